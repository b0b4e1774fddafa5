"""One self-contained page on which several models fill the same prompt, call by call."""

import json
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.stored import write_bytes
from data_pipeline.vocabulary.loading import Vocabulary
from pretrain.draws import Ints
from pretrain.model import Model, Sample
from pretrain.sampling.process import Sampling

_TEMPLATE = Path(__file__).with_name("denoising_page.html")
_MARK = '<meta name="generator" content="dlm-pretrain sample">'

Panel = dict[str, Any]


def _spelling(vocabulary: Vocabulary, token: int) -> str:
    """Spell a token as inside a text. Some tokenizers drop the space before a text's first."""
    before = vocabulary.encode("a").tolist()
    return vocabulary.decode([*before, token]).removeprefix(vocabulary.decode(before))


def record(
    model: Model, name: str, row: Ints, sampling: Sampling, seed: int, max_new_tokens: int | None
) -> tuple[Sample, Panel]:
    """Return the sample that `generate` gives first, and each network call's changes to it."""
    spell = cache(lambda token: _spelling(model.vocabulary, token))
    mask_id = model.config.network.mask_id
    start = time.perf_counter()
    frames: list[dict[str, Any]] = [{"flops": 0, "changes": []}]

    def note(x: Ints) -> None:
        changed = np.flatnonzero(x[0] != shown).tolist()
        shown[:] = x[0]
        # Uniform noise is drawn before any call, and belongs to the first frame.
        if process.calls[0] >= len(frames):
            frames.append({"flops": model.flops_of(process, row=0), "changes": []})
        frames[-1]["changes"] += [
            [place, None if x[0, place] == mask_id else spell(int(x[0, place]))]
            for place in changed
        ]

    completion = None if max_new_tokens is None else model.completion(row, max_new_tokens)
    if completion is not None:
        if len(completion.given) + completion.most_new > completion.layout.room:
            raise UserError("--html shows one row; lower --max-new-tokens")
        row = completion.next_row()
    process = model.process(row[None], [0], sampling, seed=seed, watch=note)
    shown = process.x[0].copy()
    given = [
        None if free else spell(token)
        for token, free in zip(shown.tolist(), process.free[0].tolist(), strict=True)
    ]
    model.noise.fill(process)
    sample = model.sample_of(process, row=0, seconds=time.perf_counter() - start)
    if completion is not None:
        completion.take(sample.ids)
        sample = model.joined([sample], completion)
    settings = [sampling.sampler]
    settings += [f"{key} = {value}" for key, value in sampling.sampler_settings.items()]
    if model.noise.sampler(sampling.sampler).takes_steps:
        settings.append(f"{sampling.steps} steps")
    if model.config.loops > 1:
        settings.append(f"S = {sampling.loops}")
    return sample, {"name": name, "settings": ", ".join(settings), "given": given, "frames": frames}


def require_free(path: Path) -> None:
    if path.exists() and _MARK.encode() not in path.read_bytes():
        raise UserError(f"{path} is not a page of `pretrain sample`; choose another --html")


def write_page(path: Path, panels: list[Panel]) -> None:
    # Inside a script, only a < could end the data.
    data = json.dumps(panels).replace("<", "\\u003c")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, _TEMPLATE.read_text("utf-8").replace("PANELS", data).encode())
