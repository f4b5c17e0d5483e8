"""The `fusedfp8` command."""
