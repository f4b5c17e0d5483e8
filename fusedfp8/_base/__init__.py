"""What every layer shares: the FP8 format, the op contract and the settings."""
