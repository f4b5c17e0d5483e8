"""Many layers' names in a few words."""

import re
from collections import defaultdict

NAMES_SHOWN = 8  # once the layers of a stack count as one


def by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    return groups


def abbreviate(names: list[str]) -> str:
    """Names that differ only in their numbers become one, with a count."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    words = [each[0] if len(each) == 1 else f"{pattern} ({len(each)})" for pattern, each in alike.items()]
    unshown = sum(map(len, list(alike.values())[NAMES_SHOWN:]))
    return ", ".join(words[:NAMES_SHOWN]) + (f" and {unshown} more" if unshown else "")
