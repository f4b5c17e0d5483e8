"""A call's arguments as one value, their checks, and the outputs that they declare."""
