"""Bring what an earlier release stored up to date, as it is read.

No other file knows an old format. The functions here take and return plain JSON or TOML content,
and never write. They spell out the names of files, because those are the old releases' names.
"""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.stored import read_json

Content = dict[str, Any]

# The keys that have come since version 0.3.0, with the values that runs until then had. A new key
# whose default changes a run belongs here.
_NEW_LOOP_KEYS = {"add_input": False, "norm": False}


def recipe(tables: Content) -> Content:
    """Add the keys that a run did not store, and whose default is not what that run did."""
    tables = tables | {"loop": _NEW_LOOP_KEYS | tables.get("loop", {})}
    objective = tables.get("objective", {})
    if objective.get("kind") in ("masked_consistency", "uniform_consistency"):
        tables["objective"] = {"anchor_rows": "split"} | objective
    if isinstance(tables.get("teacher"), dict):
        tables["teacher"] = recipe(tables["teacher"])
    return tables


def without_new_keys(settings: Content) -> Content:
    """Return dotted settings as version 0.3.0 had them, so that their stored hashes still match."""
    implied = [(f"loop.{key}", value) for key, value in _NEW_LOOP_KEYS.items()]
    return {key: value for key, value in settings.items() if (key, value) not in implied}


def summary(stored: Content) -> Content:
    """Add the keys that earlier releases did not write."""
    implied: Content = {
        "preset": "paper",
        "flops_are_known": True,
        "parent": None,
        "milestones": [],
        "validation_fingerprint": stored.get("data_fingerprint"),
        "training_data_is_gone": False,
        "later_tokens_in_sight": 0,
        # Only the words of its error said so.
        "diverged": "has diverged" in str(stored.get("error")),
        # The rest were not measured.
        "corpus_fingerprints": [],
        "epochs": 0,
        "bigram_nll": None,
        "val_nll_by_corpus": {},
        # The blocks of 0.2.0's `val_nll_by_block` shared rows and documents, so they are not used.
        "val_block_nlls": [],
        "val_block_tokens": [],
        "val_block_nlls_by_loops": {},
    }
    if stored.get("val_nll_is_given_length"):
        implied["val_nll_caveat"] = (
            "An earlier release left the cost of the rows' lengths out of a diffusion model's NLL, "
            "so it is no bound, and is ranked only with others like it. `pretrain eval RUN nll` "
            "gives the whole NLL."
        )
    return stored | {key: implied[key] for key in implied if key not in stored}


def metrics_line(line: Content, run_summary: Content) -> Content:
    """Bring a line of metrics up to date. Up to version 0.2.0 it has only its own step's figures.

    Its NLL on padded rows also lacks the cost of their lengths. A run that has since been resumed
    knows that cost. Until then its curve would be drawn among whole NLLs, so it has none.
    """
    line = {"loss_mean": line.get("loss"), "grad_norm_max": line.get("grad_norm")} | line
    by_loops = line.get("val_nll_by_loops")
    if not isinstance(by_loops, dict) or "val_nll_given_length" in line:
        return line
    if cost := run_summary.get("val_length_nll"):
        line["val_nll_by_loops"] = {s: nll + cost for s, nll in by_loops.items() if nll is not None}
    elif run_summary.get("val_nll_is_given_length") and run_summary["status"] != "finished":
        del line["val_nll_by_loops"]
    return line


def evaluation(result: Content, final: Mapping[str, Any], steps: int | None) -> Content:
    """Bring up to date a result of a run, whose `final` model with this config took `steps`.

    A figure of another meaning is blanked, or says so in its protocol and so gets its own table.
    """
    result = dict(result)
    protocol = result["protocol"] = dict(result["protocol"])
    if "step" not in result and result["weights_sha256"] == final.get("weights_sha256"):
        result |= {"step": steps, "training_flops": final["flops"]}
    if "sampler" in protocol:
        result.setdefault("takes_steps", protocol["sampler"] in ("ancestral", "greedy"))
    task = result["task"]
    has_answers = final.get("layout") in ("prompted", "chat")
    if task == "nll" and result.get("given_length"):
        protocol["given_length"] = True
    elif task == "nll" and has_answers and not result["details"].get("row_blocks"):
        protocol["perplexity_includes_filler"] = True
    if task == "few-step" and has_answers and "answer_nll" not in result:
        result |= {"perplexity": None, "perplexity_stderr": None}
    # Only a task that asks whether greedy decoding gives the answer has both figures.
    asks_for_greedy = task == "downstream" and {"acc", "perplexity"} <= result.keys()
    if asks_for_greedy and final.get("noise") == "uniform":
        result |= {"acc": None, "acc_stderr": None}
    return result


def network(stored: Any) -> Any:
    """Turn the flag `causal` of a model's format 1 into the pattern."""
    if not (isinstance(stored, dict) and "causal" in stored):
        return stored
    return stored | {"pattern": {"kind": "causal" if stored["causal"] else "full"}}


def is_vouched_for(config: Content, folder: Path) -> bool:
    """Say whether this is a model's config of 0.1.0, which has no checksum.

    Inside its run, such a config is refused unless it agrees with the recipe.
    """
    if "checksum" in config or config.get("tokenizer_sha256"):
        return False
    tables = _recipe_in(_run_of(folder))
    loop = tables.get("loop", {})
    expected = tables.get("model", {}) | {
        "loop_start": loop.get("start"),
        "loop_layers": loop.get("layers"),
        "mask_noise": loop.get("mask_noise"),
        "loops": loop.get("max"),
        "kind": tables.get("objective", {}).get("kind"),
    }
    found = config["network"] | {"loops": config["loops"], "kind": config["objective"].get("kind")}
    for key, value in found.items():
        if expected.get(key) not in (None, value):
            raise UserError(
                f"{folder / 'config.json'} is damaged (it has {key} = {value}, and its run's "
                f"recipe.toml has {expected[key]}); restore it"
            )
    return True


def export_facts(model_card: str, noise: str) -> Content:
    """Return the objective's kind and the layout, which an export of 0.1.0 has only in its card."""
    kind = re.search(r"\| Objective \| (\w+) \|", model_card.replace("\\_", "_"))
    layout = re.search(r"had the (\w+) layout", model_card)
    if kind is None or layout is None:
        raise UserError("this export of version 0.1.0 needs its README.md; restore it")
    if layout[1] == "padded" and noise != "none":
        raise UserError(
            "this export of version 0.1.0 lacks its rows' lengths; export its run again"
        )
    return {"objective": {"kind": kind[1]}, "layout": layout[1]}


def check_zero_shot_corpus(folder: Path) -> None:
    """Refuse a corpus of 0.1.0 whose text is not that of the published protocol."""
    from data_pipeline.manifest import read_manifest

    if folder.name in ("pubmed", "arxiv") and "revisions" not in read_manifest(folder).settings:
        raise UserError(
            f"version 0.1.0 prepared {folder}, and its hub source had spaces where the published "
            "protocol has newlines; delete the folder to prepare it again, or score it as it is "
            "with `nll --data`"
        )


def run_record(folder: Path, index: Content) -> Content:
    """Piece together the record of a run or a checkpoint from before there was one.

    `index` is its newest sound checkpoint.json. That has the `origin` since 0.2.0, and the `budget`
    since 0.3.0. The summary has both. The result is empty if no run has begun in the folder.
    """
    run = _run_of(folder)
    facts = _summary_in(folder) or _summary_in(run)
    if not (facts or index):
        return {}
    tables = _recipe_in(folder) or _recipe_in(run)
    if not tables:
        raise UserError(
            f"{folder} does not say how it was trained; restore or copy its run's recipe.toml and "
            "summary.json into it"
        )
    config = _config_in(folder)
    if not facts:
        facts = _facts_without_summary(run, tables, index, config)
    return {
        "keeps_unscored_rows": True,
        "later_tokens_in_sight": 0,
        **facts,
        **(index.get("origin") or {}),
        **(index.get("budget") or {}),
        "recipe": recipe(tables),
        "began_as_import": config.get("began_as_import", False),
        "training_data": _training_data(folder),
    }


def _facts_without_summary(run: Path, tables: Content, index: Content, config: Content) -> Content:
    """Find what resuming needs in other files. It works out the steps and the budget again."""
    origin = index.get("origin") or {}
    facts: Content = {"planned_steps": 0, "budget_flops": 0}
    facts["flops_are_known"] = config.get("flops_are_known", True)
    if not origin:
        facts["data_fingerprint"] = _data_fingerprint(tables, config)
    start = run / "teacher" if "teacher" in tables else tables.get("init_from")
    if origin.get("parent"):
        facts["inherited_flops"] = origin["parent"]["inherited_flops"]
    elif start and not index.get("budget"):
        initial = _config_in(run / start)
        if not initial:
            raise UserError(f"{run} has lost its summary.json, and {start} is gone; restore one")
        facts["inherited_flops"] = initial["flops"]
        if "init_from" in tables:
            facts["initial_weights_sha256"] = initial["weights_sha256"]
    return facts


def _data_fingerprint(tables: Content, config: Content) -> str:
    """Return that of the recipe's folders, or "" if they are gone or have another tokenizer."""
    from pretrain.data.batches import Corpus

    data = tables.get("data", {})
    with suppress(UserError, OSError):
        if folders := [Path(name) for name in data.get("folders", [])]:
            corpus = Corpus(folders, data["weights"], tables["model"]["length"], score_frame=True)
            if corpus.tokenizer.fingerprint == config.get("tokenizer", {}).get("fingerprint"):
                return corpus.fingerprint
    return ""


def _training_data(folder: Path) -> dict[str, str]:
    """Follow a run's earlier runs as far as they exist. A config lists their data since 0.3.0."""
    found: dict[str, str] = {}
    visited = set()
    while folder not in visited:
        visited.add(folder)
        if listed := _config_in(folder).get("training_data"):
            return listed | found
        run = _run_of(folder)
        found = _own_data(_summary_in(run)) | found
        tables = _recipe_in(run)
        if earlier := tables.get("init_from") or tables.get("continue_from"):
            folder = (run / earlier).resolve()
    return found


def _own_data(stored: Mapping[str, Any]) -> dict[str, str]:
    from data_pipeline.manifest import read_manifest

    paths = stored.get("data", [])
    fingerprints = stored.get("corpus_fingerprints", [])
    if len(paths) == 1:
        fingerprints = [stored.get("data_fingerprint")]
    elif not fingerprints:
        with suppress(UserError):
            fingerprints = [read_manifest(Path(path)).fingerprint for path in paths]
    return dict(zip(fingerprints, paths, strict=False))


def _run_of(folder: Path) -> Path:
    """Return the run around a model, a milestone or a checkpoint, or else the folder itself."""
    folder = folder.absolute()
    if folder.parent.name in ("checkpoints", "milestones"):
        return folder.parent.parent
    is_model = folder.name == "model" and (folder / "config.json").is_file()
    return folder.parent if is_model else folder


def _json_in(path: Path) -> Content:
    with suppress(UserError, OSError):
        return read_json(path)
    return {}


def _summary_in(run: Path) -> Content:
    stored = _json_in(run / "summary.json")
    return stored if "format_version" in stored else {}


def _recipe_in(run: Path) -> Content:
    with suppress(ValueError, OSError):
        return tomllib.loads((run / "recipe.toml").read_text("utf-8-sig"))
    return {}


def _config_in(folder: Path) -> Content:
    """Return the config of a model, or of a run's model or newest checkpoint."""
    models = [folder, folder / "model", *sorted(folder.glob("checkpoints/step-*"), reverse=True)]
    return next(filter(None, (_json_in(model / "config.json") for model in models)), {})
