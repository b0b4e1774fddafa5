"""The suite: a folder of held-out corpora, prepared with one tokenizer."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from data_pipeline import prepare
from data_pipeline.builtin import cache_folder
from data_pipeline.errors import UserError, unknown
from data_pipeline.manifest import MANIFEST
from data_pipeline.presets import ZERO_SHOT, preset_keywords
from data_pipeline.vocabulary.loading import load_vocabulary
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.workers import Failure
from pretrain.formats import upgrade

logger = logging.getLogger(__name__)


def _suite_folder(options: Options, tokenizer_fingerprint: str) -> Path:
    return options.suite or cache_folder() / "zero-shot" / tokenizer_fingerprint


def _prepare_if_absent(folder: Path, tokenizer: str | Path) -> None:
    name = folder.name
    if (folder / MANIFEST).exists():
        upgrade.check_zero_shot_corpus(folder)
        return
    if name not in ZERO_SHOT:
        raise unknown("corpus", name, ZERO_SHOT)
    logger.info("preparing %s in %s", name, folder)
    try:
        prepare(**preset_keywords(name, {"out": folder, "tokenizer": tokenizer}))
    except UserError as error:
        raise UserError(
            f"{error}. For a node without a network, run `pretrain prefetch` first. Local files "
            f"can stand in: data-pipeline prepare FILE --preset {name} --tokenizer {tokenizer} "
            f"--out {folder}"
        ) from None


def over_corpora(
    context: Context, names: Sequence[str], evaluate: Callable[[Context], Result]
) -> Result:
    """Evaluate on each corpus, which is prepared if need be. One that fails stops no other."""
    suite = _suite_folder(context.options, context.model.config.tokenizer.fingerprint)

    def evaluate_on(folder: Path) -> Result:
        context.workers.on_main(partial(_prepare_if_absent, folder, context.model.folder))
        return evaluate(replace(context, options=replace(context.options, data=folder)))

    results = []
    errors = {}
    for name in names:
        outcome = context.workers.attempt(partial(evaluate_on, suite / name))
        if isinstance(outcome, Failure):
            errors[name] = str(outcome)
        else:
            results += outcome["results"]
    return {"results": results, "errors": errors}


def fetch_corpora(options: Options, tokenizer: str | Path, names: Sequence[str]) -> Iterator[str]:
    suite = _suite_folder(options, load_vocabulary(tokenizer).info.fingerprint)
    for name in names:
        _prepare_if_absent(suite / name, tokenizer)
        yield f"the corpus {name} is in {suite / name}"
