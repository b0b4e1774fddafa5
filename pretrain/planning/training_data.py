"""The data that a model is known to have trained on, and the held-out text that is new to it.

A folder's whole training split counts, however much of it the model has read. So all models of
the same data are scored on the same documents.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from data_pipeline.builtin import cache_folder
from data_pipeline.errors import UserError
from data_pipeline.locking import lock_on
from data_pipeline.manifest import Manifest, read_manifest
from data_pipeline.overlap import DOCUMENT_WINDOW, recurring_documents
from data_pipeline.stored import read_json, write_json
from pretrain.batches import Corpus
from pretrain.formats.model_config import read_model_config
from pretrain.formats.record import Lineage, read_record
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.schema import Recipe

logger = logging.getLogger(__name__)

# In place of a folder: the user's word that what cannot be found is gone for good.
GONE = "gone"


@dataclass(frozen=True)
class TrainingData:
    """`folders` has the path of each prepared folder, by its fingerprint.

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
    memo = cache_folder() / "trained-on" / f"{manifest.fingerprint}-in-{key}-{DOCUMENT_WINDOW}.json"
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
