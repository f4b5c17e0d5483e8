from fusedfp8._bench import chart


def test_a_ratio_that_some_token_counts_lack_is_drawn(tmp_path):
    chart.draw({16: {"vs BF16": 2.0, "vs engine": 1.3}, 1: {"vs BF16": 2.5}}, "blocks", tmp_path / "blocks.svg")
    text = (tmp_path / "blocks.svg").read_text("utf-8")
    assert all(f"<!-- {label} -->" in text for label in ("vs BF16", "vs engine", "blocks", "16"))
