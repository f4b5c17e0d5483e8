"""Raises KeyboardInterrupt inside the package."""

import itertools
import sys
from pathlib import Path

import fusedfp8

PACKAGE = str(Path(fusedfp8.__file__).parent)


def interrupt_at(line, run):
    """Whether `run` got as far as this many of the package's lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False
