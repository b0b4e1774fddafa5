"""The commands, keys, recipes and links in the manual exist."""

import inspect
import re
import shlex
from dataclasses import fields

import pytest

import data_pipeline.cli
import pretrain.cli.main
from pretrain.extend import Batch, Draws, Inputs, Scored
from pretrain.objectives import OBJECTIVES
from pretrain.recipe.checking import known_keys
from pretrain.recipe.precedence import shipped_names
from tests.support import ROOT

PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
EXAMPLE = ROOT / "examples/capped-mdlm"
# The changelog may name commands, keys and files that are gone.
MANUAL = "\n".join(text for path, text in PAGES.items() if path.name != "CHANGELOG.md")
KEYS = {key for objective in OBJECTIVES.values() for key in known_keys(objective)}


@pytest.mark.parametrize(
    "line",
    re.findall(r"^ *((?:pretrain|data-pipeline) .*)", MANUAL.replace("\\\n", ""), re.MULTILINE),
)
def test_each_command_parses(line):
    program, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
    module = pretrain.cli.main if program == "pretrain" else data_pipeline.cli
    assert module.build_parser().parse_args(arguments).handler


def test_the_manual_has_every_key_and_recipe_and_no_others():
    tables = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    prose = re.sub(r"```python.*?```", "", MANUAL, flags=re.DOTALL)
    named = set(re.findall(rf"(?<![\w/.])((?:{tables})\.\w+)", prose))
    files = {
        name for name in named if name.rpartition(".")[2] in ("py", "md", "safetensors", "json")
    }
    assert named - files == {key for key in KEYS if "." in key}
    assert all(f"`{name}`" in MANUAL for name in [*shipped_names("recipe"), *shipped_names("size")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        if target.endswith(".png"):
            assert (page.parent / target).is_file()
            continue
        text = PAGES[(page.parent / target).resolve() if target else page]
        headings = {
            title.lower().replace(",", "").replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        }
        assert anchor in {"", *headings}


def test_the_walkthrough_shows_the_example_package_as_it_is():
    page = PAGES[ROOT / "docs/new-method.md"]
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    files = [
        "capped_mdlm/objective.py",
        "capped.toml",
        "capped_mdlm/task.py",
        "capped_mdlm/sampler.py",
    ]
    assert blocks == [(EXAMPLE / name).read_text() for name in files]


def test_the_reference_for_plugins_has_the_real_fields_and_arguments():
    page = PAGES[ROOT / "docs/new-method.md"]
    assert [field.name for field in fields(Batch) if f"`{field.name}`" not in page] == []
    for prefix, method in [
        ("Inputs.", Inputs.of),
        ("Scored.", Scored.of),
        ("", Draws.per_position),
    ]:
        arguments = [name for name in inspect.signature(method).parameters if name != "self"]
        assert f"`{prefix}{method.__name__}({', '.join(arguments)})`" in page


def test_the_source_files_that_the_manual_names_exist():
    named = set(re.findall(r"`((?:\w+/)+\w+\.py)`", MANUAL))
    roots = [ROOT, ROOT / "pretrain"]
    assert named
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []
