"""A run's data: whether it suits the recipe, how it fits the rows, and what of it is held out."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from data_pipeline import builtin
from data_pipeline.errors import UserError
from data_pipeline.lengths import length_that_would_do, lost_share, sampled_lengths
from data_pipeline.locking import lock_on
from data_pipeline.manifest import SPLITS, Manifest, read_manifest
from data_pipeline.overlap import DOCUMENT_WINDOW, recurring_documents
from data_pipeline.split_reader import Split
from data_pipeline.stored import read_json, write_json
from pretrain.data.batches import Corpus
from pretrain.formats.model_folder import ModelConfig, read_model_config
from pretrain.formats.record import Lineage, RunRecord, read_record
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.schema import Recipe

logger = logging.getLogger(__name__)

# In place of a folder: the user's word that what cannot be found is gone for good.
GONE = "gone"
MUCH_CUT = 0.05
MUCH_PADDING = 0.5


def open_data(
    recipe: Recipe, begun: RunRecord | None, initial: ModelConfig | None, *, needs_data: bool
) -> Corpus | None:
    """Open and check the recipe's data. `tiny` has built-in data, and a price needs none."""
    folders = [Path(folder) for folder in recipe.data.folders]
    if not folders and recipe.size == "tiny" and (needs_data or recipe.model.vocab is None):
        folders = [_builtin_data(begun, initial)]
    if not folders and needs_data:
        raise UserError(
            f"the size {recipe.size} needs --data DIR, a folder made by `data-pipeline`; "
            "the built-in corpus is for `tiny` only"
        )
    if not folders:
        return None
    corpus = Corpus(
        folders,
        recipe.data.weights,
        length=recipe.model.length,
        score_frame=recipe.data.score_frame,
        overlong=recipe.data.overlong,
        unique_tokens=recipe.data.unique_tokens,
        keeps_unscored_rows=begun is not None and begun.keeps_unscored_rows,
    )
    _check_data(recipe, corpus)
    # A run that has begun on cut documents must be able to finish.
    for split in SPLITS if begun is None else ():
        corpus.require_whole_documents(split, remedy=_ways_to_fit)
    return corpus


def _builtin_data(begun: RunRecord | None, initial: ModelConfig | None) -> Path:
    """Return the built-in corpus. A run from one of the demo's models gets it in their tokens."""
    if begun is not None:
        return builtin.builtin_corpus(begun.data_fingerprint)
    if initial is not None and initial.tokenizer.vocab_size <= builtin.SMALL_VOCAB_SIZE + 1:
        return builtin.small_builtin_corpus()
    return builtin.builtin_corpus()


def _ways_to_fit(enough: int) -> str:
    return (
        f"--set model.length={enough} holds them all, --set data.overlong=skip leaves them out, "
        "and --set data.overlong=cut cuts them, which teaches a model not to finish"
    )


def _check_data(recipe: Recipe, corpus: Corpus) -> None:
    folder = corpus.folders[0]
    tokenizer = corpus.tokenizer
    if recipe.model.vocab not in (None, tokenizer.vocab_size):
        raise UserError(
            f"model.vocab = {recipe.model.vocab} does not match the vocabulary of {folder}, "
            f"which has {tokenizer.vocab_size} ids with the mask; leave model.vocab unset"
        )
    if recipe.objective.noise_kind.has_masks and tokenizer.mask_id is None:
        raise UserError(f"{folder} has no mask token, which {recipe.name} needs; prepare it again")
    if recipe.objective.pattern.kind != "full" and corpus.layout == "fixed":
        raise UserError(
            f"{folder} has clues all over its rows, which an autoregressive or a block model "
            "cannot see; use a recipe such as mdlm, and sample it with --sampler left-to-right"
        )
    if recipe.data.within_documents and corpus.layout != "packed":
        raise UserError(
            f"data.within_documents is for packed rows, and {folder} is {corpus.layout}"
        )
    rows = recipe.batch.size if len(corpus.folders) == 1 else 1
    more = "raise data.unique_tokens" if recipe.data.unique_tokens else "add data"
    corpus.require("train", rows, f"{more}, or lower batch.size or model.length")
    corpus.require("validation", 1, "prepare it with a larger --val-fraction or --val-last")


@dataclass(frozen=True)
class TrainingData:
    """The prepared `folders` that a model has trained on, each under its fingerprint.

    A folder's whole training split counts, however much of it the model has read. So all models of
    the same data are scored on the same documents.

    A folder that is no longer in its place is refused, unless it `may_be_gone`. `flag` is how the
    user tells that. A run that `has_checkpoint` is never refused, since that would lose it.
    """

    folders: dict[str, str] = field(default_factory=dict)
    has_checkpoint: bool = False
    may_be_gone: bool = False
    flag: str = "--set data.trained_on="

    def located(self, places: Sequence[str], *, flag: str) -> "TrainingData":
        """Return this with the folders' new places, as the user has given them."""
        folders = dict(self.folders)
        for place in (Path(each).expanduser() for each in places if each != GONE):
            key = read_manifest(place).fingerprint
            if key not in folders:
                raise UserError(
                    f"{flag}{place} is not data that the model has trained on, which was "
                    f"{' and '.join(folders.values()) or 'none that is known'}"
                )
            folders[key] = str(place.absolute())
        return replace(self, folders=folders, may_be_gone=GONE in places, flag=flag)

    def _trained_on(
        self, folder: Path, manifest: Manifest, training: dict[str, str]
    ) -> dict[str, list[int] | None]:
        """Return the indices of the folder's validation documents, by the folder that has them.

        They are None for a folder that is gone.
        """
        found = {
            other: _remembered(folder, manifest, training=Path(other), key=key)
            for key, other in training.items()
            if key != manifest.fingerprint
        }
        for other in (other for other, indices in found.items() if indices is None):
            fact = (
                f"the model was trained on {other}, which is no longer there, so its text cannot "
                f"be left out of the validation split of {folder}"
            )
            if not (self.may_be_gone or self.has_checkpoint):
                raise UserError(
                    f"{fact}. Name its new place with {self.flag}DIR, or accept with "
                    f"{self.flag}{GONE} that the NLL may be too low"
                )
            logger.warning("%s", fact)
        return found

    def new_text_of(self, corpus: Corpus) -> Corpus:
        """Return the corpus without the validation documents that are training text here."""
        folders = self.folders | {
            key: path for key, path in _folders_of(corpus).items() if key in self.folders
        }
        searched = [
            self._trained_on(folder, manifest, folders)
            for folder, manifest in zip(corpus.folders, corpus.manifests, strict=True)
        ]
        if any(None in found.values() for found in searched):
            corpus = copy(corpus)
            corpus.training_data_is_gone = True
        left_out = [{other: own for other, own in found.items() if own} for found in searched]
        if not any(left_out):
            return corpus
        indices = [sorted(set(chain.from_iterable(found.values()))) for found in left_out]
        unseen = corpus.without_trained_on([np.array(own, np.int64) for own in indices])
        rows = unseen.row_counts("validation")
        for number, found in enumerate(left_out):
            if not found:
                continue
            total = corpus.manifests[number].splits["validation"].documents
            fact = (
                f"{len(indices[number]):,} of the {total:,} validation documents of "
                f"{corpus.folders[number]} are trained on, as part of {' and '.join(found)}"
            )
            if rows[number]:
                logger.info("%s; they are left out", fact)
            elif self.has_checkpoint:
                logger.warning("%s, so this run's validation NLL is too low", fact)
                return corpus
            else:
                raise UserError(
                    f"{fact}, which leaves no row to score; prepare that folder with held-out "
                    "text that is new to the model, which --validation names"
                )
        return unseen


def training_data_of_model(model: Path) -> TrainingData:
    """Return the data of a model, and of those that it began as. An import's is not known."""
    folders = read_model_config(model).training_data
    run = RunFolder.holding(model)
    if run is None:
        return TrainingData(folders)
    if not folders and (record := read_record(run.path)):
        folders = record.training_data
    # The run may have been resumed since, with its data in another place.
    summary = run.readable_summary()
    places = zip(summary.get("corpus_fingerprints", []), summary.get("data", []), strict=False)
    return TrainingData(folders | dict(places))


def training_data_of_run(
    recipe: Recipe, corpus: Corpus | None, lineage: Lineage, *, has_checkpoint: bool
) -> TrainingData:
    """Return the data that the run's model will have trained on."""
    folders = lineage.training_data | (_folders_of(corpus) if corpus else {})
    known = TrainingData(folders, has_checkpoint=has_checkpoint)
    places = recipe.data.trained_on or []
    if has_checkpoint:
        # A run that has begun may name a place that has been left since.
        places = [each for each in places if each == GONE or Path(each).expanduser().exists()]
    return known.located(places, flag=known.flag)


def _folders_of(corpus: Corpus) -> dict[str, str]:
    pairs = zip(corpus.manifests, corpus.folders, strict=True)
    return {manifest.fingerprint: str(folder.absolute()) for manifest, folder in pairs}


def _remembered(folder: Path, manifest: Manifest, *, training: Path, key: str) -> list[int] | None:
    """Search `training` for held-out text. That reads all of it, so the result is cached."""
    name = f"{manifest.fingerprint}-in-{key}-{DOCUMENT_WINDOW}.json"
    memo = builtin.cache_folder() / "trained-on" / name
    with ExitStack() as held:
        # A cache that cannot be written costs only time.
        with suppress(OSError):
            held.enter_context(lock_on(memo.with_suffix(".lock")))
        with suppress(OSError, UserError):
            return read_json(memo)["documents"]
        if not _is_in_place(training, key):
            return None
        logger.info("looking for the validation text of %s in %s", folder, training)
        indices = recurring_documents(folder, training=training).tolist()
        with suppress(OSError):
            write_json(memo, {"documents": indices})
        return indices


def _is_in_place(folder: Path, key: str) -> bool:
    try:
        manifest = read_manifest(folder)
    except UserError:
        return False
    shards = manifest.splits["train"].shards
    return manifest.fingerprint == key and all((folder / shard.file).exists() for shard in shards)


@dataclass(frozen=True)
class RowUse:
    """The share of the rows that are `cut`, and that of the positions that are `padding`."""

    cut: float = 0.0
    padding: float = 0.0
    warnings: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return (
            f"{self.cut:.1%} of the rows are cut, and {self.padding:.1%} of positions are padding"
        )

    @property
    def facts(self) -> dict[str, float]:
        return {"cut_rows_share": self.cut, "padding_share": self.padding}

    def warn(self) -> None:
        for warning in self.warnings:
            logger.warning("%s", warning)


def row_use(corpus: Corpus) -> RowUse:
    """Measure how well the training documents fit the rows."""
    if corpus.layout in ("packed", "fixed"):
        return RowUse()
    by_folder = [_use_of(split, corpus) for split in corpus.splits("train")]
    shares = [[use.cut, use.padding] for use in by_folder]
    cut, padding = np.average(shares, axis=0, weights=np.diff(corpus.slots)).tolist()
    warnings = tuple(warning for use in by_folder for warning in use.warnings)
    return RowUse(cut=cut, padding=padding, warnings=warnings)


def _use_of(split: Split, corpus: Corpus) -> RowUse:
    layout = corpus.row_layout
    lengths, prompts = sampled_lengths(split)
    held = np.minimum(lengths, layout.room)
    lost = lost_share(split, layout.room)
    remedy = length_that_would_do(split, frame=len(layout.opening))
    if layout.has_padding:
        remedy += ", and data that is prepared with --layout packed loses and wastes nothing"
    has_row = (prompts < layout.room) | corpus.keeps_unscored_rows
    if corpus.overlong == "skip":
        has_row = lengths <= layout.room
    cut = float(np.mean(lengths[has_row] > layout.room))
    padding = float(layout.room - held[has_row].mean()) / layout.length
    problems = []
    if cut and max(cut, lost) > MUCH_CUT:
        problems.append(f"{cut:.1%} of the rows are cut, and {lost:.1%} of the text is lost")
    if not has_row.all():
        problems.append(f"{1 - has_row.mean():.1%} of the documents are too long, and are left out")
    if padding > MUCH_PADDING:
        problems.append(f"{padding:.1%} of the positions are padding, which costs as much as text")
    warnings = (f"in {split.folder}, {', and '.join(problems)}; {remedy}",) if problems else ()
    return RowUse(cut=cut, padding=padding, warnings=warnings)
