from itertools import pairwise

import pytest

import pretrain
from tests.support import error_of, output_of

pytestmark = pytest.mark.slow

PROMPT = "</script><b>"


def test_the_slider_goes_from_the_prompt_to_each_sample(trained, tmp_path, capsys, browser_page):
    runs = [trained(recipe, model__length=24) for recipe in ("loopmdm", "udlm", "ar")]
    file = tmp_path / "page.html"
    flags = ["--prompt", PROMPT, "--steps", 3, "--loops", "1,2", "--html", file, "--json"]
    samples = output_of(capsys, "sample", *runs, *flags)
    assert (
        samples[1]["ids"] == pretrain.load(runs[0]).generate(prompt=PROMPT, steps=3, loops=2)[0].ids
    )

    page = browser_page
    page.goto(file.as_uri())
    panels = page.locator("section").all()
    assert len(panels) == len(samples) == 4
    vocabulary = pretrain.load(runs[0]).vocabulary
    for panel, sample in zip(panels, samples, strict=True):
        tokens = panel.locator(".text span").all_text_contents()
        assert tokens == [vocabulary.decode([token]) for token in sample["ids"]]
        _, _, calls, _, flops, _ = panel.locator(".spent").inner_text().split()
        assert (int(calls), float(flops)) == pytest.approx(
            (sample["network_calls"], sample["flops"]), rel=0.01
        )
    assert page.locator("main b").count() == 0

    page.locator("input").fill("0")
    assert page.locator(".written").count() == 0
    assert PROMPT in panels[0].inner_text()
    page.locator("input").press("ArrowRight")
    assert panels[3].locator(".written").count() == 1
    page.locator("button").click()
    page.wait_for_function("() => !document.querySelector('section:last-child .hidden')")

    flags = ["--sampler", "spread,remask", "--steps", 12, "--html", file, "--json", "--seed", 1]
    _, remasked = output_of(capsys, "sample", runs[0], *flags)
    page.goto(file.as_uri())
    panel = page.locator("section").last
    shown = []
    for call in range(remasked["network_calls"] + 1):
        page.locator("input").fill(str(call))
        shown.append(panel.locator(".text span").all_text_contents())
    assert shown[-1] == [vocabulary.decode([token]) for token in remasked["ids"]]
    moves = (pair for rows in pairwise(shown) for pair in zip(*rows, strict=True))
    assert any(before != after == " ░" for before, after in moves)

    (tmp_path / "mine.html").write_text("mine")
    assert "choose another --html" in error_of(
        capsys, "sample", runs[0], "--html", tmp_path / "mine.html"
    )
