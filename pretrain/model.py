"""A trained model: saved as safetensors and JSON, loaded without DeepSpeed or pickle."""

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.shards import checksum
from data_pipeline.stored import flush_to_disk
from data_pipeline.vocabulary.loading import CONFIG, Vocabulary, load_vocabulary
from pretrain.device import default_device, inference_dtype
from pretrain.draws import Draws, Ints
from pretrain.flops import Accountant
from pretrain.formats.checkpoint import INDEX, Checkpoint, verified_index
from pretrain.formats.model_config import (
    MODEL_CONFIG,
    WEIGHTS,
    ModelConfig,
    check_tokenizer_files,
    find_model,
    write_model_config,
)
from pretrain.network.transformer import LoopedTransformer, frozen_network, shapes_only
from pretrain.noise_kinds import NoiseKind, noise_kind
from pretrain.objectives.interface import Objective
from pretrain.objectives.stand_ins import objective_of_model
from pretrain.sampling.limits import MOST_SAMPLES, check_sample_count
from pretrain.sampling.new_tokens import Draft, given_in
from pretrain.sampling.process import Canvas, Process, Sampling
from pretrain.sampling.prompts import row_for, token_entropy

SAMPLED_TOKENS_AT_ONCE = 2**14


@dataclass(frozen=True)
class Sample:
    """`ids` is the whole row, and `text` leaves out its frame and filler.

    `entropy` is that of the row's own token frequencies, in nats. The rest is what it cost.
    """

    text: str
    ids: list[int]
    entropy: float
    precision: str
    network_calls: int
    mean_loops: float
    layer_executions: int
    flops: int
    seconds: float
    network_precision: str = "float32"


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    network: LoopedTransformer
    folder: Path
    trust_code: bool = False

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = load_vocabulary(self.folder)
        if vocabulary.info.fingerprint != self.config.tokenizer.fingerprint:
            raise UserError(f"the tokenizer in {self.folder} is not the model's; restore it")
        return vocabulary

    @cached_property
    def objective(self) -> Objective:
        return objective_of_model(self.config, trust_code=self.trust_code)

    @property
    def noise(self) -> NoiseKind:
        return noise_kind(self.config.noise)

    @property
    def device(self) -> torch.device:
        return self.network.embedding.weight.device

    @property
    def network_precision(self) -> str:
        """Of the matmuls. Losses are float32 whatever it is."""
        return str(self.network.embedding.weight.dtype).removeprefix("torch.")

    def sampling(self, **given: Any) -> Sampling:
        config = self.config
        return self.noise.sampling(
            config.length, trained_loops=config.loops, pattern=config.network.pattern.kind, **given
        )

    def generate(
        self,
        count: int = 1,
        *,
        prompt: str | Sequence[str] = "",
        infill: str = "",
        max_new_tokens: int | None = None,
        seed: int = 0,
        watch: Callable[[str], None] | None = None,
        progress: Callable[[int, str], None] | None = None,
        **settings: Any,
    ) -> list[Sample]:
        """`count` samples for each prompt, followed by `infill` with its <gap:N> marks filled.

        Without `max_new_tokens`, a sample fills the model's row. The settings are the flags of
        `pretrain sample`: sampler, steps, loops, adaptive, temperature, top_p, top_k, precision,
        and a dictionary of sampler_settings. `watch` is shown a text as it takes shape, and
        `progress` is told the number of finished samples, with a note.
        """
        config = self.config
        sampling = self.sampling(**settings)
        if not (count >= 1 and 0 <= seed < 2**63):
            raise UserError(f"count must be at least 1 and seed at least 0, not {count} and {seed}")
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        total = count * len(prompts)
        check_sample_count(total, max(config.length, max_new_tokens or 0))
        open_rows = np.array([self.row_for(each, infill) for each in prompts])
        at_once = max(1, SAMPLED_TOKENS_AT_ONCE // config.length)
        samples: list[Sample] = []
        updates = 0

        def show(x: Ints) -> None:
            nonlocal updates
            updates += 1
            if watch is not None:
                watch(self._text(x[0]))
            if progress is not None:
                progress(len(samples), f"step {updates:,}, on a batch of {len(x):,}")

        fill = partial(self.complete, sampling=sampling, seed=seed, watch=show)
        for first in range(0, total, at_once):
            indices = np.arange(first, min(first + at_once, total))
            updates = 0
            rows = open_rows[indices // count]
            if max_new_tokens is None:
                samples += fill(rows, indices.tolist())
            else:
                drafts = [self.draft(row, max_new_tokens) for row in rows]
                samples += self._written(drafts, indices, fill)
        return samples

    def row_for(self, prompt: str, infill: str) -> Ints:
        if infill and self.config.network.pattern.kind != "full":
            raise UserError(
                "an autoregressive or a block model cannot see the text after a gap; use --prompt"
            )
        return row_for(self.vocabulary, self.config.layout, self.config.length, prompt, infill)

    def draft(self, row: Ints, max_new_tokens: int) -> Draft:
        layout = self.config.row_layout
        pattern = self.config.network.pattern
        if self.config.layout == "fixed":
            raise UserError("this model fills a grid, so it has no new tokens to limit")
        if max_new_tokens < 1:
            raise UserError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        given = given_in(row, layout)
        room = layout.room - len(given)
        if pattern.kind == "full" and max_new_tokens > room:
            raise UserError(
                f"the model's row has room for {room} new tokens; only a block model or an "
                "autoregressive one goes on past it"
            )
        return Draft(layout, pattern, given, most_new=max_new_tokens)

    def _written(
        self, drafts: Sequence[Draft], indices: Ints, fill: Callable[..., list[Sample]]
    ) -> list[Sample]:
        """Each later row of a sample takes the draws of an index that no sample has."""
        parts: list[list[Sample]] = [[] for _ in drafts]
        while due := [number for number, draft in enumerate(drafts) if not draft.is_done]:
            rows = np.array([drafts[number].next_row() for number in due])
            own_indices = indices[due] + MOST_SAMPLES * len(parts[due[0]])
            for number, part in zip(due, fill(rows, own_indices.tolist()), strict=True):
                drafts[number].take(part.ids)
                parts[number].append(part)
        return [self.joined(own, draft.ids) for own, draft in zip(parts, drafts, strict=True)]

    def joined(self, parts: Sequence[Sample], ids: list[int]) -> Sample:
        """A sample with these ids, at the cost of all the parts."""
        costs = ("network_calls", "layer_executions", "flops", "seconds")
        spent: dict[str, Any] = {key: sum(getattr(part, key) for part in parts) for key in costs}
        row = np.array(ids)
        return replace(parts[0], text=self._text(row), ids=ids, entropy=token_entropy(row), **spent)

    def complete(
        self,
        rows: Ints,
        indices: Sequence[int],
        sampling: Sampling,
        seed: int,
        watch: Callable[[Ints], None] | None = None,
    ) -> list[Sample]:
        """Fill the FREE positions of rows [B, L]. Row i is sample number `indices[i]`."""
        start = time.perf_counter()
        process = self.process(rows, indices, sampling, seed=seed, watch=watch)
        self.noise.fill(process)
        seconds_a_row = (time.perf_counter() - start) / len(rows)
        return [self.sample_of(process, row, seconds_a_row) for row in range(len(rows))]

    def process(
        self,
        rows: Ints,
        indices: Sequence[int],
        sampling: Sampling,
        seed: int,
        watch: Callable[[Ints], None] | None = None,
    ) -> Process:
        config = self.config
        layout = config.row_layout
        draws = Draws(seed, step=0, rows=np.array(indices), batch_size=len(rows))
        return Process(
            self.network,
            Canvas.of(
                rows, draws, row_lengths=config.row_lengths, eos=layout.eos, ends=layout.has_end
            ),
            draws,
            sampling,
            predicts_posterior=self.objective.predicts_posterior,
            watch=watch,
        )

    def flops_of(self, process: Process, row: int) -> int:
        """What the row has cost so far."""
        accountant = Accountant(self.config.network)
        layer_flops = int(process.position_layers[row]) * accountant.layer
        return layer_flops + int(process.positions[row]) * accountant.projection

    def sample_of(self, process: Process, row: int, seconds: float) -> Sample:
        network = self.config.network
        ids = process.x[row]
        calls = int(process.calls[row])
        loops = int(process.loops[row])
        return Sample(
            text=self._text(ids),
            ids=ids.tolist(),
            entropy=token_entropy(ids),
            precision=process.settings.precision,
            network_calls=calls,
            mean_loops=loops / max(calls, 1),
            layer_executions=calls * network.executions(loops=0) + loops * network.loop_layers,
            flops=self.flops_of(process, row),
            seconds=seconds,
            network_precision=self.network_precision,
        )

    def _text(self, ids: Ints) -> str:
        return self.vocabulary.decode(self.config.row_layout.text_of(ids.tolist()))


def describe_model(config: ModelConfig, tokenizer_folder: Path, folder: Path, sha256: str) -> None:
    """Write all of a model but its weights."""
    tokenizer_sha256 = {}
    for name in (config.tokenizer.file, CONFIG):
        shutil.copyfile(tokenizer_folder / name, folder / name)
        flush_to_disk(folder / name)
        tokenizer_sha256[name] = checksum(tokenizer_folder / name)
    sums = {"weights_sha256": sha256, "tokenizer_sha256": tokenizer_sha256}
    write_model_config(folder, config.model_copy(update=sums))


def save_model(
    folder: Path, config: ModelConfig, write_weights: Callable[[Path], None], tokenizer_folder: Path
) -> None:
    unfinished = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    write_weights(unfinished / WEIGHTS)
    describe_model(config, tokenizer_folder, unfinished, checksum(unfinished / WEIGHTS))
    if folder.exists():
        # It may hold the user's own files. The config comes last, and vouches for the others.
        for file in sorted(unfinished.iterdir(), key=lambda file: file.name == MODEL_CONFIG):
            file.replace(folder / file.name)
        unfinished.rmdir()
        flush_to_disk(folder)
    else:
        unfinished.rename(folder)
    flush_to_disk(folder.parent)


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    # safetensors leaves its files private, and a run folder is often shared with colleagues.
    path.chmod(path.parent.stat().st_mode & 0o666)
    flush_to_disk(path)


def stored_weights(folder: Path, config: ModelConfig) -> dict[str, Tensor]:
    """Checked, and mapped from their file in its own type, so that processes share one copy."""
    network = shapes_only(config.network)
    is_checkpoint = (folder / INDEX).exists()
    try:
        if is_checkpoint:
            checkpoint = Checkpoint(folder, verified_index(folder))
            weights = {name: checkpoint.tensor("ema", name) for name in network.weights()}
        else:
            weights = load_file(folder / WEIGHTS)
        network.check_shapes({name: tensor.shape for name, tensor in weights.items()})
        if not is_checkpoint and checksum(folder / WEIGHTS) != config.weights_sha256:
            raise ValueError("they do not match their checksum")
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        if is_checkpoint:
            remedy = "use another checkpoint"
        elif config.imported_from:
            remedy = "delete that folder and import the model again"
        else:
            remedy = "delete that folder and repeat the training command, which writes it again"
        raise UserError(f"cannot load the weights in {folder} ({error}); {remedy}") from None
    return weights


def load(
    run: str | Path,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    trust_code: bool = False,
) -> Model:
    """The averaged weights of a finished run, a milestone, a checkpoint or an imported model.

    Only with `trust_code` is a plug-in that the model names imported.
    """
    folder, config = find_model(run)
    check_tokenizer_files(folder, config)
    device = torch.device(device or default_device())
    network = frozen_network(config.network, device, dtype)
    network.load_weights(stored_weights(folder, config))
    if trust_code:
        objective_of_model(config, trust_code=True)
    return Model(config, network, folder, trust_code)


def load_for_inference(
    run: str | Path, device: torch.device, dtype: str | None, *, trust_code: bool = False
) -> Model:
    """In the named type, or else the device's fast one.

    An imported model is never rounded below its own file: bf16 raises GPT-2's perplexity by 1%.
    """
    config = find_model(run)[1]
    if dtype is None and config.imported_from and config.imported_dtype != "bfloat16":
        dtype = "float32"
    return load(run, device, inference_dtype(device, dtype), trust_code=trust_code)
