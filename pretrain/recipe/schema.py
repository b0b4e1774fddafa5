"""Every setting of a run. docs/training.md describes the keys."""

import json
import math
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    SerializeAsAny,
    model_validator,
)

from data_pipeline.errors import UserError
from pretrain.data.batches import Overlong
from pretrain.device import DeviceChoice
from pretrain.flops import Convention
from pretrain.formats.settings import Count, Fraction, Rate, Settings
from pretrain.network.config import (
    LAYER_KINDS,
    AttentionBias,
    LayerName,
    NetworkConfig,
    Place,
    RopeScaling,
)
from pretrain.network.foreign_trial import measured
from pretrain.objectives.interface import Objective

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Interval = Annotated[int, Field(ge=0, lt=2**63)]
Shares = Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(max_length=1000)]


def exact_flops(value: Any) -> int:
    """Read 1e21 as exactly 10**21, which a float does not hold."""
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        number = Decimal("nan")
    if not (number.is_finite() and 1 <= number <= 10**30):
        raise ValueError("give a number of FLOPs between 1 and 1e30, such as 2e18")
    return int(number)


def folder_name(name: str) -> str:
    if not name or name.startswith(".") or "/" in name or "\0" in name:
        raise ValueError("it names a folder, so it cannot be empty, hold a / or start with a dot")
    return name


# Stored as text, because TOML's integers end at 2**63.
Flops = Annotated[int, BeforeValidator(exact_flops), PlainSerializer(str)]


class ModelSettings(Settings):
    layers: Annotated[int, Field(ge=1, le=1024)]
    width: Annotated[int, Field(ge=2, le=2**16)]
    heads: Count
    length: Annotated[int, Field(ge=2, le=2**20)]
    dropout: Rate = 0.0
    block: LayerName = "dit"
    mlp_width: Count | None = None
    # Unset, these are `heads`, width / heads, and the epsilon of the block's kind.
    kv_heads: Count | None = None
    head_width: Annotated[int, Field(ge=2, le=2**16, multiple_of=2)] | None = None
    norm_eps: Positive | None = None
    rope_base: Annotated[float, Field(gt=1)] = 10000.0
    rope_scaling: RopeScaling | None = None
    vocab: Count | None = None
    time_conditioning: bool = False
    tie_embeddings: bool = False
    attention_bias: AttentionBias = False
    local_init: bool = False
    neighbour_init: bool = False
    unit_init: bool = False
    qk_norm: bool = False
    positions: Literal["rotary", "learned", "sudoku", "absolute"] = "rotary"
    shift_outputs: bool = False

    @property
    def hidden_width(self) -> int:
        return self.mlp_width or LAYER_KINDS[self.block].usual_mlp_width(self.width)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.head_width is None and self.width % (2 * self.heads):
            raise ValueError(
                f"model.width = {self.width} must be a multiple of twice model.heads = "
                f"{self.heads}, because rotary positions pair up each head's channels"
            )
        if self.heads % (self.kv_heads or 1):
            raise ValueError(
                f"model.kv_heads = {self.kv_heads} must divide model.heads = {self.heads}, since "
                "each head of keys serves equally many heads of queries"
            )
        scaling = self.rope_scaling
        if scaling and not (min(scaling[:4]) > 0 and scaling[1] < scaling[2]):
            raise ValueError(
                "model.rope_scaling needs positive numbers, the second under the third"
            )
        if self.positions == "sudoku" and self.length != 81:
            raise ValueError('model.positions = "sudoku" needs model.length = 81')
        for key in ("local_init", "neighbour_init"):
            if getattr(self, key) and not self.attention_bias:
                raise ValueError(
                    f"model.{key} sets attention biases, so it needs model.attention_bias"
                )
        if self.unit_init and self.tie_embeddings:
            raise ValueError(
                "model.unit_init gives the input and output tables different scales, so it "
                "cannot go with model.tie_embeddings"
            )
        return self


def _is_looped(loop: dict[str, Any]) -> bool:
    """Give the default of `add_input` and `norm`. Injection takes the place of both."""
    return loop.get("max", 1) > 1 and not loop.get("injection")


class LoopSettings(Settings):
    start: Annotated[int, Field(ge=0)]
    layers: Count
    max: Annotated[int, Field(ge=1, le=512)]
    counts: Literal["uniform", "fixed", "lognormal_poisson", "flop_proportional"] = "uniform"
    # The share of the budget before which S = 1.
    begin: Rate = 0.0
    # Whether the network starts as the one without loops. Unset, it does if they begin late.
    gate: bool | None = None
    mask_noise: bool = False
    injection: bool = False
    # With both, Hk = LayerNorm(mid(Hk-1) + H0). With neither, Hk = mid(Hk-1).
    add_input: bool = Field(default_factory=_is_looped)
    norm: bool = Field(default_factory=_is_looped)

    @property
    def begins_late(self) -> bool:
        return self.max > 1 and self.begin > 0

    @property
    def alters_one_pass(self) -> bool:
        """Whether the network differs from the one without loops even at S = 1."""
        return self.add_input or self.norm

    @property
    def is_plain(self) -> bool:
        """Whether this is the network without loops, wherever the loop is said to lie."""
        return self.max == 1 and not self.alters_one_pass

    @property
    def starts_plain(self) -> bool:
        """Whether the first steps are those of the network without loops."""
        waits = self.begins_late and (self.is_gated or not self.alters_one_pass)
        return (self.is_plain or waits) and not self.mask_noise

    @property
    def is_gated(self) -> bool:
        return not self.is_plain and (self.begins_late if self.gate is None else self.gate)

    def lacking_for(self, trained: "LoopSettings") -> dict[str, Any]:
        """Return the settings that weights with the `trained` loop need, and this one lacks."""
        if trained.is_plain or (self.is_plain and not trained.alters_one_pass):
            return {}
        keys = ["add_input", "norm", *(["start", "layers"] if trained.alters_one_pass else [])]
        theirs = {key: getattr(trained, key) for key in keys} | {"gate": trained.is_gated}
        ours = {key: getattr(self, key) for key in keys} | {"gate": self.is_gated}
        return {key: value for key, value in theirs.items() if value != ours[key]}

    @property
    def deepest(self) -> int:
        return 2 * self.max if self.counts == "lognormal_poisson" and self.max > 1 else self.max


class BatchSettings(Settings):
    size: Annotated[int, Field(ge=1, le=2**20)]
    micro: Count | None = None
    accumulation: Count | None = None
    micro_tokens: Count | None = None


class OptimizerSettings(Settings):
    kind: Literal["adamw", "muon"] = "adamw"
    lr: Positive
    # The rates of the input and output tables, as multiples of `lr`.
    embedding_lr_ratio: Positive = 1.0
    output_lr_ratio: Positive = 1.0
    # The width at which the rates are as stated. Unset, they are so at any width.
    base_width: Count | None = None
    momentum: Rate = 0.95
    schedule: Literal["constant", "cosine", "wsd"] = "constant"
    warmup: Fraction = 0.0025
    warmup_steps: Interval | None = None
    decay: Fraction = 0.2
    final_lr_ratio: Fraction = 0.0
    betas: tuple[Rate, Rate] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    # Unset, the input tables decay like every other matrix.
    embedding_weight_decay: NonNegative | None = None
    clip: NonNegative = 1.0
    skip_spikes: bool = False

    def lr_ratios(self, width: int) -> dict[str, float]:
        """Return the multiples of `lr` for the matrices that do not take it as it is.

        An update's effect on a layer's output grows with the width under Adam, and with its square
        root under Muon. So with `base_width` those rates fall so, and one `lr` serves every width.
        """
        narrowing = 1.0 if self.base_width is None else self.base_width / width
        return {
            "blocks": math.sqrt(narrowing) if self.kind == "muon" else narrowing,
            "embeddings": self.embedding_lr_ratio,
            "output": self.output_lr_ratio * narrowing,
        }


class EmaSettings(Settings):
    eval: Rate = 0.9999
    target: Rate = 0.999


class BudgetSettings(Settings):
    flops: Flops | None = None
    steps: Count | None = None
    # The plan turns either of these into steps.
    epochs: Annotated[float, Field(gt=0, le=1e9)] | None = None
    tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    convention: Convention = "dense"


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class DataSettings(Settings):
    folders: list[str] = []
    weights: list[Positive] = []
    # The run trains on only this many tokens of its corpus.
    unique_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    score_frame: bool = True
    within_documents: bool = False
    # Unset, a document that is too long for its row is refused.
    overlong: Overlong | None = None
    # Where the data of the model that the run starts from lies now, or "gone".
    trained_on: Annotated[list[str], BeforeValidator(_as_list)] | None = None

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.folders):
            raise ValueError("data.weights needs one weight for each of data.folders")
        return self

    def as_flags(self) -> list[str]:
        """Return the `--data` flags that name these folders."""
        flags = []
        for index, name in enumerate(self.folders):
            flags += ["--data", f"{name}={self.weights[index]}" if self.weights else name]
        return flags


class ValidationSettings(Settings):
    rows: Annotated[int, Field(ge=1, le=2**24)] = 2048
    count: Count = 20
    samples: Annotated[int, Field(ge=0, le=4096)] | None = None


class CheckpointSettings(Settings):
    every_steps: Interval = 0
    every_minutes: NonNegative = 30.0
    keep: Count = 2
    # Shares of the budget at which a model, or a whole checkpoint, is kept for good.
    milestones: Shares = []
    branch_points: Shares = []


class LogSettings(Settings):
    every_steps: Count = 10
    wandb: Literal["off", "offline", "online"] = "off"
    project: str = "dlm-pretrain"


class EngineSettings(Settings):
    device: DeviceChoice = "auto"
    attention: Literal["auto", "cudnn", "flash", "efficient", "math", "flex"] = "auto"
    activation_checkpointing: bool = False
    compile: bool | None = None
    reduce_once: bool | None = None
    max_skipped_steps: Count = 5
    timeout_minutes: Positive = 20.0
    gpus: Count = 1


class Recipe(Settings):
    name: Annotated[str, AfterValidator(folder_name)]
    size: str
    preset: str = "paper"
    seed: Interval = 0
    deterministic: bool = False
    init_from: str | None = None
    continue_from: str | None = None
    objective: SerializeAsAny[Objective]
    model: ModelSettings
    # By place, the `kind` and the settings of another package's module.
    modules: dict[Place, dict[str, JsonValue]] | None = None
    loop: LoopSettings
    batch: BatchSettings
    optimizer: OptimizerSettings
    ema: EmaSettings = EmaSettings()
    budget: BudgetSettings
    data: DataSettings = DataSettings()
    validation: ValidationSettings = ValidationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    engine: EngineSettings = EngineSettings()
    # The run that comes first, for a distillation without `init_from`.
    teacher: "Recipe | None" = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        loop = self.loop
        layers = self.model.layers
        if loop.start + loop.layers > layers:
            raise ValueError(
                f"the loop block (loop.start = {loop.start}, loop.layers = {loop.layers}) lies "
                f"outside the network, whose layers are 0 to {layers - 1} (model.layers = "
                f"{layers}); move or shorten it"
            )
        noise = self.objective.noise_kind
        if self.model.time_conditioning and self.objective.pattern.is_causal:
            raise ValueError(
                "model.time_conditioning needs a diffusion objective, which has a time"
            )
        if self.model.shift_outputs and self.objective.pattern.is_causal:
            raise ValueError("model.shift_outputs is for a diffusion objective")
        pattern = self.objective.pattern
        noise.check_network(
            pattern, time_conditioning=self.model.time_conditioning, mask_noise=loop.mask_noise
        )
        if pattern.block_length > self.model.length:
            raise ValueError("objective.block_length is over model.length")
        if pattern.draft_length > self.model.length:
            raise ValueError("objective.draft_length is over model.length")
        if loop.mask_noise and pattern.most_halves > 1:
            raise ValueError(
                "loop.mask_noise cannot go with blocks or drafts: its noise depends on the "
                "row's shape, which differs between training and sampling"
            )
        return self

    @model_validator(mode="after")
    def _modules_fit(self) -> Self:
        places = set(self.modules or ())
        if "layer" in places and places & {"mlp", "attention"}:
            raise ValueError("modules.layer takes the place of modules.mlp and modules.attention")
        loop = self.loop
        has_our_rule = loop.alters_one_pass or loop.is_gated or loop.injection
        if "loop" in places and (loop.max == 1 or has_our_rule):
            raise ValueError(
                "modules.loop is the rule of a loop, so it needs a loop.max over 1, and none of "
                "loop.add_input, loop.norm, loop.gate and loop.injection"
            )
        return self

    @property
    def plain_until(self) -> float | None:
        """The share of the budget at which late loops or drafts begin, if it has any."""
        shares = [self.loop.begin if self.loop.begins_late else None, self.objective.changes_at]
        return min(filter(None, shares), default=None)

    def network(self, vocab: int, mask_id: int | None, eos: int = 0) -> NetworkConfig:
        model = self.model
        plain = NetworkConfig(
            **model.model_dump(exclude={"vocab", "mlp_width"}),
            vocab=vocab,
            mask_id=mask_id,
            mlp_width=model.hidden_width,
            loop_start=self.loop.start,
            loop_layers=self.loop.layers,
            mask_noise=self.loop.mask_noise,
            injection=self.loop.injection,
            loop_add_input=self.loop.add_input,
            loop_norm=self.loop.norm,
            loop_gate=self.loop.is_gated,
            pattern=self.objective.pattern,
            document_edge=eos if self.data.within_documents else None,
        )
        modules = []
        for place, table in sorted((self.modules or {}).items()):
            settings = {key: value for key, value in sorted(table.items()) if key != "kind"}
            kind = str(table["kind"])
            modules.append(measured(place, kind, json.dumps(settings), plain, self.loop.deepest))
        network = replace(plain, modules=tuple(modules))
        if network.has_state != self.objective.uses_state:
            raise UserError(
                "a state needs both a modules.input whose `forward` takes `previous`, and an "
                "objective with `uses_state`, which trains the network to read it"
            )
        if network.has_state and network.pattern.kind != "full":
            raise UserError("a state needs whole rows, since a cache runs each position only once")
        return network
