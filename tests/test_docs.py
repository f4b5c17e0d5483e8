"""The manual's Python runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SNIPPETS = {name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for name, page in PAGES.items()}
del SNIPPETS["trainers.md"]  # tests/integrations/test_trainers.py runs those, and checks that they fuse


@pytest.mark.parametrize("name", [name for name in SNIPPETS if SNIPPETS[name]])
def test_a_page_s_snippets_run_in_order(name):
    exec(compile("\n".join(SNIPPETS[name]), name, "exec"), {})


@pytest.mark.parametrize("name", PAGES)
def test_a_page_s_links_and_paths_exist(name):
    text = PAGES[name].read_text("utf-8")
    links = [PAGES[name].parent / link for link in re.findall(r"\]\(([\w./]+)", text)]
    paths = [ROOT / path for path in re.findall(r"`((?:fusedfp8|templates|tests|examples|\w+logues)/[\w./]*)`", text)]
    assert [each for each in links + paths if not each.exists()] == []
