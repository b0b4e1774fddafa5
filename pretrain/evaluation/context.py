"""What every task is given: the model, the processes, and the user's choices."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from data_pipeline.builtin import builtin_corpus
from data_pipeline.errors import UserError
from data_pipeline.manifest import MANIFEST, read_manifest
from data_pipeline.shards import checksum
from data_pipeline.stored import fingerprint, write_json
from pretrain import plugins
from pretrain.data.batches import Corpus, Overlong, Rows
from pretrain.draws import Ints
from pretrain.evaluation.judge import Judge, judge_files, load_judge
from pretrain.evaluation.tasks import TASKS
from pretrain.evaluation.workers import Journal, Workers
from pretrain.formats.model_folder import ModelConfig
from pretrain.formats.run_folder import FORMAT_VERSION, TASK_NAME, RunFolder
from pretrain.model import Model, Sample
from pretrain.objectives.stand_ins import is_plugin
from pretrain.planning.training_data import training_data_of_model
from pretrain.recipe.stored import read_resolved
from pretrain.sampling.limits import check_sample_count
from pretrain.sampling.process import Sampling
from pretrain.sampling.prompts import token_entropy

Result = dict[str, Any]
Item = TypeVar("Item")
T = TypeVar("T")

_WAYS_TO_FIT = (
    "--overlong skip scores only those that fit, and --overlong cut only the start of each. Text "
    "that is prepared with --layout packed is scored whole"
)


@dataclass(frozen=True)
class Options:
    """The flags of `pretrain eval`. Where one is unset, each task has its own default."""

    data: Path | None = None
    overlong: Overlong | None = None
    trained_on: Sequence[str] = ()
    loops: Sequence[int] = ()
    adaptive: float | None = None
    steps: Sequence[int] = ()
    temperatures: Sequence[float] = ()
    sampler: str | None = None
    sampler_settings: Mapping[str, Any] | None = None
    task_settings: Mapping[str, Any] | None = None
    top_p: float | None = None
    precision: str | None = None
    count: int | None = None
    draws: int | None = None
    batch: int | None = None
    seed: int = 0
    judge: str = "gpt2-large"
    suite: Path | None = None
    corpora: Sequence[str] = ()
    harness_tasks: Sequence[str] = ()
    include_path: Path | None = None
    shots: int | None = None
    questions: str = "hf:openai/gsm8k:main:test"
    run_generated_code: bool = False


def own_corpus(run: RunFolder, config: ModelConfig, overlong: Overlong | None = None) -> Corpus:
    """Open the data that a run trained on, if it still lies where it did."""
    summary = run.summary()
    folders = [Path(path) for path in summary["data"]]
    data = read_resolved(run.recipe_file).data
    moved = [path for path in folders if not (path / MANIFEST).is_file()]
    if moved and not data.folders:
        folders = [builtin_corpus(summary["data_fingerprint"])]
    elif moved:
        raise UserError(
            f"the run's data is no longer in {moved[0]}; tell `pretrain eval` its new place "
            "with --data DIR"
        )
    corpus = Corpus(
        folders,
        data.weights,
        length=config.length,
        score_frame=config.score_frame,
        overlong=overlong or data.overlong,
    )
    if corpus.fingerprint != summary["data_fingerprint"]:
        raise UserError(
            f"the data in {' and '.join(summary['data'])} has been prepared again since the run "
            "trained on it, so its validation split may hold the run's training text; pass "
            "--data DIR with the run's data as it was, or with text that is new to the model"
        )
    return corpus


def corpus_for(
    model: Model, run: RunFolder, folder: Path | None = None, overlong: Overlong | None = None
) -> Corpus:
    """Open a prepared folder, or the run's own data, cut as the model expects.

    What the run was told to do with long documents holds only for its own.
    """
    config = model.config
    if folder is not None:
        own_folders = run.readable_summary().get("corpus_fingerprints", [])
        if read_manifest(folder).fingerprint in own_folders:
            overlong = overlong or read_resolved(run.recipe_file).data.overlong
        corpus = Corpus(
            [folder], [], length=config.length, score_frame=config.score_frame, overlong=overlong
        )
    elif config.imported_from:
        raise UserError(
            "an imported model has no data of its own; pass --data DIR, prepared with "
            f"--tokenizer {model.folder}"
        )
    else:
        corpus = own_corpus(run, config, overlong)
    if corpus.tokenizer.fingerprint != config.tokenizer.fingerprint:
        raise UserError(
            f"{corpus.folders[0]} was prepared with another tokenizer than the model's; "
            f"prepare it again with --tokenizer {model.folder}"
        )
    corpus.require("validation", 1, "prepare it with --val-fraction 1 to evaluate on all of it")
    return corpus


def data_entropy(corpus: Corpus) -> float:
    """Return the mean entropy of some validation rows, to hold samples against."""
    batch = Rows(corpus, "validation", seed=0).read(np.arange(256))
    attended = np.ones_like(batch.frame) if batch.attended is None else batch.attended
    entropies = [token_entropy(row[kept]) for row, kept in zip(batch.x0, attended, strict=True)]
    return float(np.mean(entropies))


def progress_folder(run: RunFolder, model: Model, options: Options, tasks: Sequence[str]) -> Path:
    """Return the folder for the journals of one command, under the code that it runs now."""
    flags = {name: str(value) for name, value in asdict(options).items()}
    command = [model.config.weights_sha256, model.network_precision, flags, list(tasks)]
    files = sorted(Path(plugins.__file__).parent.rglob("*.py"))
    for task in tasks:
        if task not in TASKS:
            files += plugins.source_files(task, plugins.TASKS)
    if options.sampler and plugins.names_a_plugin(options.sampler, plugins.SAMPLERS):
        files += plugins.source_files(options.sampler, plugins.SAMPLERS)
    if model.trust_code and is_plugin(kind := model.config.objective["kind"]):
        files += plugins.source_files(kind, plugins.OBJECTIVES)
    for module in model.config.network.modules:
        files += plugins.source_files(module.kind, group="")
    code = [checksum(file) for file in files]
    return run.evaluations / f".progress-{fingerprint([command, code])}"


@dataclass(frozen=True)
class Context:
    run: RunFolder
    model: Model
    workers: Workers
    progress_folder: Path
    options: Options

    @property
    def rows_at_once(self) -> int:
        return self.options.batch or self.model.rows_at_once

    @property
    def loops(self) -> Sequence[int]:
        return self.options.loops or [self.model.config.loops]

    @cached_property
    def corpus(self) -> Corpus:
        options = self.options
        corpus = corpus_for(self.model, self.run, options.data, options.overlong)
        known = training_data_of_model(self.model.folder)
        return known.located(options.trained_on, flag="--trained-on ").new_text_of(corpus)

    def data_protocol(self, corpus: Corpus | None = None) -> Result:
        """Return what a result records of the held-out text that it was measured on."""
        corpus = corpus or self.corpus
        protocol: Result = {"data_fingerprint": corpus.fingerprint}
        if corpus.overlong and corpus.loses_held_out_text:
            protocol["overlong"] = corpus.overlong
        if corpus.training_data_is_gone:
            protocol["training_data_is_gone"] = True
        return protocol

    @cached_property
    def judge(self) -> Judge:
        return load_judge(self.options.judge, self.model.device)

    @cached_property
    def _named_inputs(self) -> list[str | None]:
        """The fingerprints of what lies at --data and --judge now. A task may need neither."""
        found: list[str | None] = []
        with suppress(UserError, OSError):
            if self.options.data is not None:
                found.append(read_manifest(self.options.data).fingerprint)
        with suppress(UserError, OSError):
            found.append(judge_files(self.options.judge))
        return found

    def open_data_and_judge(self) -> None:
        """Open both now, so that a fault in either shows before the sampling."""
        _ = self.corpus
        _ = self.judge

    def held_out(self, default_count: int, corpus: Corpus | None = None) -> tuple[Rows, int]:
        """Return the validation rows in the order that all models share, and how many to use."""
        corpus = corpus or self.corpus
        corpus.require_whole_documents("validation", remedy=lambda _: _WAYS_TO_FIT)
        rows = Rows(corpus, "validation", seed=0)
        return rows, min(len(rows), self.options.count or default_count)

    def check_loops(self) -> None:
        """Refuse loop counts, or adaptive stopping, that the model cannot run."""
        self.model.sampling(loops=max(self.loops), adaptive=self.options.adaptive)

    def sampling(self, **settings: Any) -> Sampling:
        """Return the task's settings, with the user's choice of sampler over them."""
        for key in ("sampler", "sampler_settings", "adaptive", "top_p", "precision"):
            chosen = getattr(self.options, key)
            if chosen is not None:
                settings[key] = chosen
        return self.model.sampling(**settings)

    def map(
        self,
        work: Callable[[list[Item]], Sequence[T]],
        items: Sequence[Item],
        *,
        batch: int,
        name: Sequence[object],
    ) -> list[T]:
        """Do `work` on batches of the items, shared among the processes and resumable.

        `name` tells this work from any other that the command does on equal items. JSON must be
        able to hold it, the items and the results.
        """
        key = fingerprint([name, self._named_inputs, batch, list(items)])
        journal = Journal(self.progress_folder, key)
        return self.workers.map(work, items, batch=batch, journal=journal)

    def complete(self, rows: Ints, sampling: Sampling) -> list[Sample]:
        def work(indices: list[int]) -> list[Result]:
            samples = self.model.complete(rows[indices], indices, sampling, seed=self.options.seed)
            return [asdict(sample) for sample in samples]

        # Samples depend on neither the data nor the judge, so they outlive a change of either.
        batch = self.rows_at_once
        key = fingerprint([sampling.protocol, hashlib.sha256(rows.tobytes()).hexdigest(), batch])
        journal = Journal(self.progress_folder, key)
        found = self.workers.map(work, range(len(rows)), batch=batch, journal=journal)
        return [Sample(**fields) for fields in found]

    def sample_count(self, default: int) -> int:
        count = self.options.count or default
        check_sample_count(count, self.model.config.length)
        return count

    def keep(
        self, task: str, protocol: Result, values: Result, details: Result | None = None
    ) -> Result:
        """Store a result in the run's folder, in place of any with its weights and protocol.

        `details` are too long to print, so they go into the file only.
        """
        if not re.fullmatch(TASK_NAME, task):
            raise UserError(f"a result's task is named with letters, digits, - and _, not {task!r}")
        if self.options.task_settings:
            protocol = protocol | {"task_settings": self.options.task_settings}
        name = protocol.get("sampler")
        if name and name in (self.options.sampler, *self.model.noise.samplers):
            # A report must not import a plug-in to learn this.
            sampler = self.model.noise.sampler(name)
            values = values | {"takes_steps": sampler.takes_steps}
            if sampler.defaults and "sampler_settings" not in protocol:
                own = self.sampling(sampler=name).sampler_settings
                protocol = protocol | {"sampler_settings": own}
        # A plug-in's figures are often numpy's or torch's.
        text = json.dumps([protocol, values, details], default=lambda array: array.tolist())
        protocol, values, details = json.loads(text)
        config = self.model.config
        protocol = {
            "weights": "ema",
            "network_precision": self.model.network_precision,
            "seed": self.options.seed,
        } | protocol
        weights = self.model.config.weights_sha256
        result = {
            "task": task,
            **values,
            "step": None if config.imported_from else self.run.steps_behind(self.model.folder),
            "training_flops": config.flops if config.flops_are_known or config.flops else None,
            "protocol": protocol,
            "weights_sha256": weights,
        }
        if self.workers.main:
            self.run.evaluations.mkdir(exist_ok=True)
            path = self.run.evaluations / f"{task}-{fingerprint([protocol, weights])}.json"
            write_json(path, {"format_version": FORMAT_VERSION, **result, "details": details or {}})
        return result
