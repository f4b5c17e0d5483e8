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


@pytest.mark.hub
@pytest.mark.slow
def test_the_readme_s_model_generates():
    (snippet,) = re.findall(r"```py\n(.*?)```", PAGES["README.md"].read_text("utf-8"), re.S)
    names = {}
    exec(snippet.replace("Qwen/Qwen3-8B", "HuggingFaceTB/SmolLM2-135M-Instruct").replace("=128", "=3"), names)
    assert names["model"].model.layers[0].mlp.up_proj.frozen
    assert names["tokens"].shape[1] == names["prompt"].input_ids.shape[1] + 3


@pytest.mark.parametrize("name", PAGES)
def test_a_page_s_links_and_paths_exist(name):
    text = PAGES[name].read_text("utf-8")
    links = [PAGES[name].parent / link for link in re.findall(r"\]\(([\w./]+)", text)]
    paths = [ROOT / path for path in re.findall(r"`((?:fusedfp8|templates|tests|examples|\w+logues)/[\w./]*)`", text)]
    assert [each for each in links + paths if not each.exists()] == []
