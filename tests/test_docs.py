"""The commands, keys, recipes and links in the manual exist."""

import re
import shlex

import pytest

import data_pipeline.cli
import pretrain.cli.main
from pretrain.objectives import objective_classes
from pretrain.recipe.layers import preset_names
from pretrain.recipe.resolve import known_keys
from tests.support import ROOT

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())
KEYS = {key for objective in objective_classes().values() for key in known_keys(objective)}


@pytest.mark.parametrize(
    "line", re.findall(r"^ *((?:pretrain|data-pipeline) .*)", MANUAL, re.MULTILINE)
)
def test_each_command_parses(line):
    program, *arguments = shlex.split(line, comments=True)
    module = pretrain.cli.main if program == "pretrain" else data_pipeline.cli
    assert module.build_parser().parse_args(arguments).handler


def test_the_manual_has_every_key_and_recipe_and_no_others():
    tables = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    named = set(re.findall(rf"(?<![\w/.])((?:{tables})\.\w+)", MANUAL))
    files = {
        name for name in named if name.rpartition(".")[2] in ("py", "md", "safetensors", "json")
    }
    assert named - files == {key for key in KEYS if "." in key}
    assert all(f"`{name}`" in MANUAL for name in [*preset_names("recipe"), *preset_names("size")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", PAGES[page]):
        text = PAGES[(page.parent / target).resolve() if target else page]
        headings = {
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        }
        assert anchor in {"", *headings}
