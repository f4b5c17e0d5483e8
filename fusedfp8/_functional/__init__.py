"""The public functions, and the shortest way from each to its launch."""
