"""A trained model: saved as safetensors and JSON, loaded without DeepSpeed or pickle."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.manifest import Layout, TokenizerInfo
from data_pipeline.stored import flush_to_disk, read_versioned, write_json
from data_pipeline.vocabulary.loading import CONFIG, Vocabulary, load_vocabulary
from pretrain.batches import opening_id
from pretrain.draws import Draws, Ints
from pretrain.flops import Accountant
from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import LoopedTransformer, frozen_network
from pretrain.objectives import objective_class
from pretrain.objectives.interface import Noise, Objective
from pretrain.run_folder import RunFolder
from pretrain.sampling.ancestral import sample_ancestral
from pretrain.sampling.canvas import Canvas, Filled
from pretrain.sampling.left_to_right import sample_left_to_right

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
MODEL_CONFIG = "config.json"
SAMPLED_TOKENS_AT_ONCE = 2**14


class ModelConfig(BaseModel):
    format_version: int = FORMAT_VERSION
    network: NetworkConfig
    objective: dict[str, Any]
    noise: Noise
    score_frame: bool
    length: int
    loops: int
    layout: Layout
    tokenizer: TokenizerInfo


@dataclass(frozen=True)
class Sample:
    """`ids` is the whole row, and `text` leaves out its frame and filler.

    `entropy` is that of the row's own token frequencies, in nats. The rest is what it cost.
    """

    text: str
    ids: list[int]
    entropy: float
    network_calls: int
    layer_executions: int
    flops: int
    seconds: float


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    network: LoopedTransformer
    folder: Path

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = load_vocabulary(self.folder)
        if vocabulary.info.fingerprint != self.config.tokenizer.fingerprint:
            raise UserError(f"the tokenizer in {self.folder} is not the model's; restore it")
        return vocabulary

    @cached_property
    def objective(self) -> Objective:
        settings = self.config.objective
        return objective_class(settings["kind"]).model_validate(settings)

    @property
    def device(self) -> torch.device:
        return self.network.embedding.weight.device

    def generate(
        self,
        count: int = 1,
        *,
        prompt: str = "",
        steps: int | None = None,
        loops: int | None = None,
        temperature: float = 1.0,
        seed: int = 0,
    ) -> list[Sample]:
        """Samples that start with `prompt`.

        A diffusion model takes `steps` steps (default: its length). `loops` defaults to the most
        that the model was trained with.
        """
        loops = self.config.loops if loops is None else loops
        self._check(count, steps, loops, temperature, seed)
        row, at_once = self._canvas(prompt), max(1, SAMPLED_TOKENS_AT_ONCE // self.config.length)
        samples = []
        for first in range(0, count, at_once):
            indices = np.arange(first, min(first + at_once, count))
            canvas = Canvas(
                np.tile(row.ids, (len(indices), 1)), np.tile(row.free, (len(indices), 1))
            )
            draws, start = Draws(seed, 0, indices, count), time.perf_counter()
            if self.config.noise == "none":
                filled = sample_left_to_right(
                    self.network, canvas, draws, loops=loops, temperature=temperature
                )
            else:
                filled = sample_ancestral(
                    self.network,
                    canvas,
                    draws,
                    steps=steps or self.config.length,
                    loops=loops,
                    temperature=temperature,
                )
            samples += self._samples(filled, loops, time.perf_counter() - start)
        return samples

    def _check(
        self, count: int, steps: int | None, loops: int, temperature: float, seed: int
    ) -> None:
        for name, value, most in (
            ("count", count, 2**24),
            ("steps", steps, 2**20),
            ("loops", loops, 1024),
        ):
            if value is not None and not 1 <= value <= most:
                raise UserError(f"{name} must lie between 1 and {most:,}, not {value}")
        if not 0 <= temperature < float("inf"):
            raise UserError(f"the temperature must be 0 or more, not {temperature}")
        if not 0 <= seed < 2**63:
            raise UserError(f"the seed must lie between 0 and 2**63 - 1, not {seed}")
        if loops > 1 and self.config.loops == 1:
            raise UserError("this model was trained without loops; leave --loops out")

    def _canvas(self, prompt: str) -> Canvas:
        """A row as training laid it out, with the prompt in place."""
        config = self.config
        if config.layout == "prompted":
            if not prompt:
                raise UserError("this model was trained on prompts; give one with --prompt")
            before = self.vocabulary.encode(prompt + "\n").tolist()
        else:
            before = [opening_id(config.tokenizer), *self.vocabulary.encode(prompt).tolist()]
        after = [config.tokenizer.eos_id] if config.layout == "packed" else []
        room = config.length - len(before) - len(after)
        if room < 1:
            raise UserError(
                f"the prompt leaves no room in the model's {config.length} tokens; "
                f"shorten it by at least {1 - room}"
            )
        free = [False] * len(before) + [True] * room + [False] * len(after)
        return Canvas(np.array([*before, *[0] * room, *after]), np.array(free))

    def _samples(self, filled: Filled, loops: int, seconds: float) -> list[Sample]:
        network = self.config.network
        per_position = Accountant(network, self.config.length).forward(loops)
        return [
            Sample(
                text=self._text(ids.tolist()),
                ids=ids.tolist(),
                entropy=token_entropy(ids),
                network_calls=int(calls),
                layer_executions=int(calls) * network.executions(loops),
                flops=int(positions) * per_position,
                seconds=seconds / len(filled.ids),
            )
            for ids, calls, positions in zip(
                filled.ids, filled.calls, filled.positions, strict=True
            )
        ]

    def _text(self, ids: list[int]) -> str:
        if self.config.layout == "packed":
            return self.vocabulary.decode(ids[1:-1])
        ids, eos = ids[self.config.layout == "padded" :], self.config.tokenizer.eos_id
        return self.vocabulary.decode(ids[: ids.index(eos)] if eos in ids else ids)


def token_entropy(ids: Ints) -> float:
    frequencies = np.unique(ids, return_counts=True)[1] / len(ids)
    return float(frequencies @ np.log(1 / frequencies))


def save_model(
    folder: Path, config: ModelConfig, weights: Mapping[str, Tensor], tokenizer_folder: Path
) -> None:
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    for name in (config.tokenizer.file, CONFIG):
        shutil.copyfile(tokenizer_folder / name, partial / name)
        flush_to_disk(partial / name)
    save_tensors(partial / WEIGHTS, weights)
    write_json(partial / MODEL_CONFIG, config.model_dump())
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
    flush_to_disk(folder.parent)


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    # safetensors leaves its files private, and a run folder is often shared with colleagues.
    path.chmod(path.parent.stat().st_mode & 0o666)
    flush_to_disk(path)


def load(run: str | Path, device: str | torch.device | None = None) -> Model:
    """The model of a finished run, from the run's folder or its `model/`, in float32."""
    folder = Path(run)
    if not (folder / MODEL_CONFIG).is_file():
        folder = RunFolder(folder).finished_model()
    path = folder / MODEL_CONFIG
    try:
        config = ModelConfig.model_validate(read_versioned(path, "model", FORMAT_VERSION))
    except ValidationError as error:
        raise UserError(f"{path} is damaged ({error.errors()[0]['loc']}); restore it") from None
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    network = frozen_network(config.network, device, torch.float32)
    try:
        network.load_weights(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, ValueError) as error:
        raise UserError(
            f"cannot load {folder / WEIGHTS} ({error}); delete {folder} and repeat the training "
            "command, which writes it again from the last checkpoint"
        ) from None
    return Model(config, network, folder)
