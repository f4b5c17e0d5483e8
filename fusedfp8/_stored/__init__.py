"""All that exists only to open what earlier releases stored. Nothing else may count on it."""
