"""Other libraries. All that fusedfp8 changes in one is in that library's own module."""
