"""Helpers that several test files share."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from data_pipeline.manifest import SPLITS, read_manifest
from data_pipeline.split_reader import Split

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
IDEAS = {name: ROOT / f"examples/{name}/{name}.toml" for name in ("loopholing", "experts", "gidd")}
GOLDEN = json.loads((ROOT / "tests/golden.json").read_text())

# A network that takes a few milliseconds a step.
SMALL = {
    "model.width": 16,
    "model.heads": 2,
    "model.length": 16,
    "data.overlong": "cut",
    "batch.size": 8,
    "validation.rows": 32,
    "validation.count": 2,
    "log.every_steps": 1,
}


def assignments(settings):
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def small_flags(data, settings=None):
    pairs = assignments(SMALL | (settings or {}))
    return ["--data", str(data), *(part for pair in pairs for part in ("--set", pair))]


def small_plan(recipe, data, settings=None, ds_config="zero2", ranks=1):
    from pretrain.planning.plan import make_plan
    from pretrain.recipe.resolve import BUDGETS, RunFlags, resolve

    length = read_manifest(Path(data)).settings.get("length")
    grid = {"model.length": length} if length else {}
    budget = {} if set(BUDGETS) & set(settings or {}) else {"budget.steps": 4}
    pairs = assignments(SMALL | {"model.mlp_width": 40} | budget | (settings or {}) | grid)
    flags = RunFlags(recipe, data=[str(data)], ds_config=str(ds_config), assignments=pairs)
    resolved, deepspeed = resolve(flags, ranks)
    return make_plan(resolved), deepspeed


def write_jsonl(path, records):
    lines = (json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in records)
    path.write_text("".join(lines))
    return path


def turns(*texts):
    """A conversation that the user begins."""
    roles = ["user", "assistant"]
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


def write_harness_tasks(folder, questions):
    """A task of each of lm-eval's kinds. Returns the flags that choose them."""
    # Even a barely trained model prefers common words to bytes that it has never seen.
    options = ["the a", "\u0416\u0416"]
    records = [
        {"q": f"Q{n}: ", "choices": options[:: 1 - n % 2 * 2], "gold": n % 2}
        for n in range(questions)
    ]
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(write_jsonl(folder / "q.jsonl", records))},
            "cache_dir": str(folder),
        },
        "test_split": "test",
        "doc_to_text": "q",
    }
    kinds = {
        "choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
        },
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "q"},
        "written": {
            "output_type": "generate_until",
            "doc_to_target": "q",
            "generation_kwargs": {"until": ["\n"]},
        },
    }
    for name, kind in kinds.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **kind}))
    return ["--harness-tasks", *kinds, "--include-path", folder]


def stored_ids(folder, splits=SPLITS):
    manifest = read_manifest(folder)
    opened = [Split(folder, manifest.splits[name]) for name in splits]
    return [split.document(i)[0].tolist() for split in opened for i in range(split.info.documents)]


def file_contents(folder, pattern="**/*"):
    files = (path for path in sorted(folder.glob(pattern)) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return result


def unavailable(reason):
    """CI installs everything, so there a missing tool is a failure and not a skip."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def llama_cpp(program, *arguments):
    """Run one of its programs. `.ci/run` installs them beside the environment."""
    places = os.pathsep.join([os.environ["PATH"], str(ROOT / ".venv/llama.cpp/bin")])
    found = shutil.which(program, path=places) or unavailable(f"{program} is not on PATH")
    command = [found, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, errors="replace")


def from_hub(name, file):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, file)
    except OSError as error:
        unavailable(f"the hub does not give {name}: {error}")


def status_of(*arguments):
    """Run a `pretrain` command in this process."""
    from pretrain.cli.main import main

    with mock.patch.dict(os.environ):
        return main(list(map(str, arguments)))


def output_of(capsys, *arguments):
    """What a `pretrain ... --json` command prints."""
    capsys.readouterr()
    status, printed = status_of(*arguments), capsys.readouterr()
    assert status == 0, printed.err
    return json.loads(printed.out)


def error_of(capsys, *arguments):
    """The one message of a `pretrain` command that is refused."""
    capsys.readouterr()
    status, printed = status_of(*arguments), capsys.readouterr()
    assert (status, printed.out, printed.err.count("error: ")) == (2, "", 1), printed.err
    assert "Traceback" not in printed.err
    return printed.err
