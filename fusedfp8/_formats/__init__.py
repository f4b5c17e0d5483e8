"""FP8 values, their scales and the recipes that say which share one."""
