"""Process-wide settings that steer the choice of kernel."""

from typing import NamedTuple


class Settings(NamedTuple):
    sm_limit: int | None = None
    batch_invariant: bool = False


current = Settings()


def set_sm_limit(count: int | None) -> None:
    """Run later GEMMs on at most `count` SMs, leaving the rest to communication. `None` lifts the limit.

    It never causes a compile. A captured graph keeps the limit it was captured with.
    """
    global current
    if count is not None and (isinstance(count, bool) or not isinstance(count, int)):
        raise TypeError(f"count must be an int or None, not {type(count).__name__}")
    if count is not None and count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    current = current._replace(sm_limit=count)


def set_batch_invariant(flag: bool) -> None:
    """Make a row's bits independent of the batch around it, and of the SM limit.

    K is then never split over SMs, so small batches through narrow layers are slower.
    """
    global current
    if not isinstance(flag, bool):
        raise TypeError(f"flag must be a bool, not {type(flag).__name__}")
    current = current._replace(batch_invariant=flag)
