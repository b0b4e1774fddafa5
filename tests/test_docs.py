"""The commands, keys, recipes and links in the manual exist."""

import inspect
import os
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

import data_pipeline.cli
import pretrain.cli.main
from pretrain.extend import Batch, Draws, Inputs, Scored
from pretrain.formats.model_folder import write_model_config
from pretrain.objectives import OBJECTIVES
from pretrain.planning.plan import make_plan
from pretrain.recipe.checking import known_keys
from pretrain.recipe.precedence import shipped_names
from pretrain.recipe.resolve import RunFlags, resolve
from tests.support import ROOT, output_of, turns, write_jsonl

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
        name for name in named if name.endswith((".py", ".md", ".safetensors", ".json", ".png"))
    }
    assert named - files == {key for key in KEYS if "." in key}
    assert all(f"`{name}`" in MANUAL for name in [*shipped_names("recipe"), *shipped_names("size")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        if target.endswith(".png") or "examples/" in target:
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
        "capped_mdlm/focal.py",
        "../experts/experts.toml",
        "capped_mdlm/task.py",
        "capped_mdlm/sampler.py",
    ]
    del blocks[4:6]
    for block, name in zip(blocks, files, strict=True):
        assert (EXAMPLE / name).read_text().endswith(block)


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


def planned_commands():
    """Yield the run flags of each command that trains, and of each recipe of a comparison."""
    start = r"pretrain (?:train|plan|doctor|bench|compare)|deepspeed .*?pretrain/run\.py"
    for line in re.findall(rf"^ *(?:{start})\b(.*)", MANUAL.replace("\\\n", ""), re.MULTILINE):
        flags = re.sub(r" --bench \S+| --json.*", "", line)
        recipes = re.search(r" --recipes((?: [^-\s]\S*)+)", flags)
        for name in recipes[1].split() if recipes else [None]:
            own = flags.replace(recipes[0], f" --recipe {name}") if name else flags
            yield shlex.split(own, comments=True)


@pytest.mark.slow
def test_each_run_of_the_manual_can_be_planned(
    tmp_path, monkeypatch, capsys, prose, chat_tokenizer
):
    """On stand-ins: any data is one corpus, and a model is a config of the right shape and cost."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setenv("DLM_DATA", "data/any")
    for folder in ("examples", "ds_configs"):
        Path(folder).symlink_to(ROOT / folder)
    texts = write_jsonl(tmp_path / "in.jsonl", [f"{number} {prose}" for number in range(9)])
    chats = write_jsonl(tmp_path / "chats.jsonl", [turns(f"{n}?", "a") for n in range(99)])
    data_pipeline.prepare([texts], "text", chat_tokenizer, val_last=1)
    data_pipeline.prepare([chats], "chat", chat_tokenizer, layout="chat", val_last=1)
    monkeypatch.setattr("data_pipeline.builtin._prepared", lambda _: tmp_path / "text")

    def model(folder, recipe, *, flops=None, settings=(), **facts):
        flags = RunFlags(recipe, preset="tuned", data=["text"], flops=flops, assignments=settings)
        config = make_plan(resolve(flags)[0]).model_config()
        Path(folder).mkdir(parents=True)
        facts |= {"training_data": {}, "tokenizer_sha256": {"tokenizer.json": ""}}
        write_model_config(Path(folder), config.model_copy(update=facts))

    for recipe in ("ar", "mdlm"):
        model(f"runs/demo/{recipe}", recipe, flops="2e12")
    smollm2 = ["model.layers=30", "model.width=576", "model.heads=9", "budget.steps=1"]
    for name in ("smollm2", "instruct"):
        imported = {"imported_from": name, "flops_are_known": False}
        model(f"models/{name}", "ar", settings=smollm2, **imported)
    first = pretrain.train(
        recipe="mdlm",
        data="text",
        out="runs/first",
        settings={"budget.steps": 1, "validation.rows": 4},
    )
    (checkpoint,) = first.checkpoints.glob("step-*")
    Path("data").mkdir()
    for flags in planned_commands():
        flags = [re.sub(r"runs/first/checkpoints/.*", str(checkpoint), each) for each in flags]
        flags = [os.path.expandvars(each) for each in flags]
        for folder in re.findall(r"--data (data/[\w-]+)", " ".join(flags)):
            if not Path(folder).exists():
                Path(folder).symlink_to(tmp_path / ("chat" if "gsm8k" in folder else "text"))
        if "--out" in flags:
            flags[flags.index("--out") + 1] = "runs/unused"
        plan = output_of(capsys, "plan", *flags, "--json")
        assert plan["steps"] >= 10, flags
        if "init_from=models/instruct" in flags:
            assert 2.5 < plan["epochs"] <= 3
