"""The commands, keys, recipes and links in the manual exist."""

import re
import shlex

import pytest

import data_pipeline.cli
import pretrain.cli.main
from pretrain.formats.run_folder import RunFolder
from pretrain.objectives import objective_classes
from pretrain.recipe.checking import known_keys
from pretrain.recipe.precedence import shipped_names
from tests.support import ROOT, small_flags

PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
EXAMPLE = ROOT / "examples/capped-mdlm"
MANUAL = "\n".join(PAGES.values())
KEYS = {key for objective in objective_classes().values() for key in known_keys(objective)}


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
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        }
        assert anchor in {"", *headings}


@pytest.mark.slow
def test_a_method_file_in_the_way_of_version_0_1_still_trains(
    tmp_path, monkeypatch, packed, request
):
    source = (EXAMPLE / "capped_mdlm/objective.py").read_text()
    imports = """
from pretrain.batches import Batch
from pretrain.draws import Draws
from pretrain.objectives.interface import Example, Moment, Scored, TokenPrediction
from pretrain.objectives.masked_diffusion import MaskedObjective, masked_at_random_times
from pretrain.objectives.masked_diffusion import masked_inputs
"""
    source = re.sub(r"from pretrain.extend import \(.*?\)", imports, source, flags=re.DOTALL)
    (tmp_path / "capped.py").write_text(f"{source}\nOBJECTIVE = Capped")
    (tmp_path / "capped.toml").write_text('objective = { kind = "capped", cap = 8 }')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        pretrain.objectives, "__path__", [*pretrain.objectives.__path__, str(tmp_path)]
    )
    objective_classes.cache_clear()
    request.addfinalizer(objective_classes.cache_clear)

    command = ["compare", "--recipes", "mdlm", "capped.toml", "--out", "runs/capped"]
    command += small_flags(packed, {"budget.steps": 12})
    assert pretrain.cli.main.main(command) == 0
    plain, capped = (
        RunFolder(tmp_path / "runs/capped" / name).metrics() for name in ("mdlm", "capped")
    )
    assert [line["flops"] for line in plain] == [line["flops"] for line in capped]
    assert sum(line["loss"] for line in capped) < 0.99 * sum(line["loss"] for line in plain)


def test_the_walkthrough_shows_the_example_package_as_it_is():
    page = PAGES[ROOT / "docs/new-method.md"]
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    files = ["capped_mdlm/objective.py", "capped.toml", "capped_mdlm/task.py"]
    assert blocks == [(EXAMPLE / name).read_text() for name in files]


def test_the_source_files_that_the_manual_names_exist():
    named = set(re.findall(r"`((?:\w+/)+\w+\.py)`", MANUAL))
    roots = [ROOT, ROOT / "pretrain"]
    assert named
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []
