"""Run another package's module on random states, to learn its cost and whether its NLL is sound.

Our attention and the looped layers are replaced by functions of one position. So whatever passes
between positions, and whatever torch counts, is the module's own doing.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from data_pipeline.errors import UserError, first_line
from pretrain.network.config import ForeignModule, ForeignWeight, NetworkConfig, Place, WeightRole
from pretrain.network.foreign import (
    Foreign,
    own_losses,
    positional_names,
    require_same_modules,
    sizes_offered,
    trust,
    trusted_class,
)
from pretrain.network.layers import Attention
from pretrain.network.transformer import NoInitialValues

# What `forward` may name after the states.
_OFFERED: dict[Place, tuple[str, ...]] = {
    "mlp": ("attended",),
    "attention": ("attended", "context"),
    "layer": ("attended", "context"),
    "loop": ("attended", "layers", "h0", "k"),
    "input": ("attended", "ids", "positions", "previous"),
    "head": (),
}
_SHORT = 16
_LONGEST = 2048
# Gains and biases may be among the matrices' elements without a matmul.
_LEAST_FLOPS_A_WEIGHT = 1.8

# The tensors [B, L, ...] of one call, by name.
Given = dict[str, Tensor]


@cache
def measured(
    place: Place, kind: str, settings: str, network: NetworkConfig, loops: int
) -> ForeignModule:
    """Return the module's description, or refuse it. This leaves torch's random numbers alone."""
    build = trusted_class(kind)
    try:
        _require_offered("__init__", build.__init__, [*sizes_offered(network), "attention"], 0)
        takes = _require_offered("forward", build.forward, list(_OFFERED[place]), skipped=1)
        draft = ForeignModule(
            place=place,
            kind=kind,
            settings=settings,
            takes=takes,
            loops=loops if "k" in takes else 1,
        )
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.enable_grad():
            return _described(draft, network)
    except UserError as error:
        raise UserError(f"the module {kind} {error}") from None
    except Exception as error:
        cause = first_line(error)
        raise UserError(f"the module {kind} fails with {type(error).__name__}: {cause}") from error


def trust_modules(network: NetworkConfig, *, name: str) -> None:
    """Import a trained network's modules, and refuse any whose code has changed since."""
    plain = replace(network, modules=())
    for own in network.modules:
        trust(own.kind)
    now = tuple(
        measured(own.place, own.kind, own.settings, plain, own.loops) for own in network.modules
    )
    require_same_modules(replace(network, modules=now), trained=network, name=name)


def _require_offered(name: str, method: Any, offered: list[str], skipped: int) -> tuple[str, ...]:
    asked = tuple(positional_names(method)[skipped:])
    for each in asked:
        if each not in offered:
            raise UserError(
                f"asks for {each} in {name}, which can have {', '.join(offered) or 'nothing more'};"
                " a setting of your own goes after a * in __init__"
            )
    return asked


def _described(draft: ForeignModule, network: NetworkConfig) -> ForeignModule:
    trial = _Trial(draft, network)
    weights = _weights_of(trial.foreign.module)
    witness = trial.witness()
    costs = set()
    for k in trial.loop_numbers:
        trial.k = k
        _check_independence(trial)
        costs |= {_counted(trial, rows=rows, length=_SHORT) / rows for rows in (1, 1, 3)}
    if len(costs) > 1:
        raise UserError(
            "must cost the same FLOPs whatever its tokens and its loop, for a budget to be planned"
        )
    _check_restoring(trial)
    matrices = [weight for weight in weights if weight.is_matrix]
    one_token = _flops_of_one_token(trial, matrices)
    one_row, two_rows = (_kept_bytes(trial, rows=rows, length=4 * _SHORT) for rows in (1, 2))
    described = replace(
        draft,
        weights=weights,
        flops=_flops_a_token(trial),
        flops_a_key=trial.flops_a_key,
        idle_parameters=max(0, sum(each.matrix.elements for each in matrices) - one_token // 2),
        # The difference leaves out the weights, which are kept once for all tokens.
        kept_bytes=max(0, two_rows - one_row) // (4 * _SHORT),
        witness=witness,
        reads_padding=_reads_padding(trial),
    )
    trial.foreign.bfloat16()
    trial.run(trial.given(rows=2, length=2))
    return described


class _Trial:
    """The module with random weights, since zeros would hide most faults. This is its `context`."""

    def __init__(self, draft: ForeignModule, network: NetworkConfig) -> None:
        self.network = network
        self.place = draft.place
        self.foreign = Foreign(draft, network, Attention)
        self.flops_a_key = 0
        self.segments: Tensor | None = None
        self.k = 1
        self.loop_numbers = range(1, draft.loops + 1)
        torch.default_generator.manual_seed(0)
        for weight in self.foreign.parameters():
            bound = (3 / max(weight.shape[-1:], default=1)) ** 0.5
            nn.init.uniform_(weight, -bound, bound)

    def given(self, *, rows: int, length: int) -> Given:
        shape = (rows, length, self.network.width)
        states = {name: 4 * torch.rand(shape) - 2 for name in ("x", "h0", "previous")}
        return states | {
            "ids": (torch.rand(rows, length) * self.network.vocab).long(),
            "positions": torch.arange(length).expand(rows, -1) % self.network.length,
        }

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        head_width = self.network.layer_shape.head_width
        has_heads = q.ndim == k.ndim == v.ndim == 4 and q.shape[3] == k.shape[3] == head_width
        if not (has_heads and q.shape[:2] == k.shape[:2] == v.shape[:2] == self._rows_and_length):
            raise UserError(f"must attend with queries and keys [B, L, heads, {head_width}]")
        self.flops_a_key += 2 * q.shape[2] * (head_width + v.shape[3])
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        return (q * k).mean(3, keepdim=True).sigmoid() * v

    def run(self, given: Given) -> tuple[Tensor, Tensor]:
        """Return the output [B, L, ...] and the module's own loss [B]."""
        x = given["x"]
        self._rows_and_length = x.shape[:2]
        self.flops_a_key = 0
        looped = []

        def layers(h: Tensor) -> Tensor:
            looped.append(h.shape)
            return h.sin()

        others = {name: part for name, part in given.items() if name != "x"}
        with own_losses(self.foreign) as losses:
            y = self.foreign(x, self, layers=layers, k=self.k, **others)
        if y.shape[:2] != x.shape[:2] or (self.place != "head" and y.shape != x.shape):
            raise UserError("must return a tensor of the shape of its input")
        if any(loss.shape != (len(x),) for loss in losses):
            raise UserError("must return its loss as one value for each row")
        if self.place == "loop" and looped != [x.shape]:
            raise UserError("must call `layers` exactly once, on states of its input's shape")
        return y, sum(losses, x.new_zeros(len(x)))

    @torch.no_grad()
    def witness(self) -> tuple[float, ...]:
        """Stored models hold these numbers, so neither the draws nor the stand-ins may change."""
        self.foreign.eval()
        given = self.given(rows=1, length=_SHORT)
        outputs = []
        for k in self.loop_numbers[:2]:
            self.k = k
            outputs.append(self.run(given)[0].flatten())
        y = torch.cat(outputs)
        signs = torch.rand(len(y), 4) - 0.5
        return tuple(round(each, 6) for each in (y @ signs / len(y) ** 0.5).tolist())


def _weights_of(module: nn.Module) -> tuple[ForeignWeight, ...]:
    named = dict(module.named_parameters())
    if not all(weight.ndim and weight.requires_grad for weight in named.values()):
        raise UserError("must have weights that are trainable, and have at least one dimension")
    if len(module.state_dict()) > len(named) or list(module.buffers()):
        raise UserError("has a buffer or a shared weight, which a run would not restore")
    roles: dict[int, WeightRole] = {}
    fused: dict[int, tuple[int, ...]] = {}
    for part in module.modules():
        if isinstance(part, nn.Embedding):
            roles[id(part.weight)] = "table"
        elif isinstance(part, nn.Conv1d):
            roles[id(part.weight)] = "other"
        elif isinstance(part, Attention):
            fused[id(part.qkv.weight)] = tuple(count * part.head_width for count in part.heads)
    return tuple(
        ForeignWeight(
            name=name,
            shape=tuple(weight.shape),
            role=roles.get(id(weight), "matrix" if weight.ndim > 1 else "other"),
            outputs=fused.get(id(weight), ()),
        )
        for name, weight in named.items()
    )


def _check_independence(trial: _Trial) -> None:
    """Equal states, like a row of masks, all choose the same experts, and exceed any capacity."""
    given = trial.given(rows=8, length=8 * _SHORT)
    given["x"][2:] = given["x"][0, 0]
    if _mixes(trial, given, dim=0):
        raise UserError(
            "gives a row another output or loss beside other rows, so a run would depend on its "
            "ranks; it must treat each row by itself, and in evaluation draw no random number"
        )
    network = trial.network
    sees_whole_row = network.pattern.kind == "full" and network.document_edge is None
    if (trial.place == "head" or not sees_whole_row) and _mixes(trial, given, dim=1):
        raise UserError(
            "gives a position another output beside other positions, so it could pass on tokens "
            "that must stay hidden; here only `context.attend` may mix positions"
        )


def _mixes(trial: _Trial, given: Given, *, dim: int) -> bool:
    """Dropout hides a dependence from a comparison of outputs, but not from the gradient."""

    def run(given: Given) -> Tensor:
        y, loss = trial.run(given)
        # A row's loss may depend on all its positions.
        return y + loss[:, None, None] if dim == 0 else y

    def differs_in_parts() -> bool:
        parts = {name: whole.tensor_split([1, 3], dim) for name, whole in given.items()}
        apart = [run({name: own[n] for name, own in parts.items()}).detach() for n in range(3)]
        return not torch.allclose(run(given), torch.cat(apart, dim), rtol=1e-3, atol=1e-4)

    trial.foreign.train()
    states = [part.requires_grad_() for part in given.values() if part.is_floating_point()]
    y = run(given)
    is_random = not torch.equal(y, run(given))
    every_other = y.movedim(dim, 0)[::2].square().sum()
    gradients = torch.autograd.grad(every_other, states, materialize_grads=True)
    if any(gradient.movedim(dim, 0)[1::2].any() for gradient in gradients):
        return True
    if not is_random and differs_in_parts():
        return True
    trial.foreign.eval()
    return differs_in_parts()


@torch.no_grad()
def _check_restoring(trial: _Trial) -> None:
    """A loaded model's modules are built without values, and then get the weights."""
    with torch.device("meta"), NoInitialValues():
        blank = _Trial(trial.foreign.own, trial.network)
    blank.k = trial.k
    blank.foreign.to_empty(device="cpu").load_state_dict(trial.foreign.state_dict())
    attributes = [value for part in blank.foreign.modules() for value in vars(part).values()]
    given = trial.given(rows=1, length=_SHORT)
    trial.foreign.eval()
    blank.foreign.eval()
    has_lost_values = any(isinstance(value, Tensor) for value in attributes)
    if has_lost_values or not torch.allclose(blank.run(given)[0], trial.run(given)[0]):
        raise UserError("holds a value that is not among its weights, which a run would not save")


def _counted(trial: _Trial, *, rows: int, length: int) -> int:
    trial.foreign.train()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        trial.run(trial.given(rows=rows, length=length))
    return counter.get_total_flops()


def _flops_a_token(trial: _Trial) -> int:
    """Count a row of the model's length. A very long one's cost is taken to be a quadratic."""
    length = trial.network.length
    if length <= _LONGEST:
        return round(_counted(trial, rows=1, length=length) / length)
    quarters = (_counted(trial, rows=1, length=n * _LONGEST // 4) for n in (1, 2, 3, 4))
    one, two, three, four = quarters

    def of_row(n: float) -> float:
        return one + (n - 1) * (two - one) + (n - 1) * (n - 2) / 2 * (three - 2 * two + one)

    if four != of_row(4):
        raise UserError(f"must cost a quadratic in the length, for rows of over {_LONGEST} tokens")
    return round(of_row(4 * length / _LONGEST) / length)


@torch.no_grad()
def _reads_padding(trial: _Trial) -> bool:
    given = trial.given(rows=1, length=2 * _SHORT)
    trial.foreign.eval()
    alone, _ = trial.run({name: part[:, :_SHORT] for name, part in given.items()})
    trial.segments = torch.arange(2 * _SHORT)[None] < _SHORT
    padded, _ = trial.run(given)
    trial.segments = None
    return not torch.allclose(padded[:, :_SHORT], alone, rtol=1e-3, atol=1e-4)


def _flops_of_one_token(trial: _Trial, matrices: list[ForeignWeight]) -> int:
    """Count them, and refuse a module that uses more weights than those FLOPs could."""
    flops = _counted(trial, rows=1, length=1)
    y, _ = trial.run(trial.given(rows=1, length=1))
    weights = [trial.foreign.module.get_parameter(each.name) for each in matrices]
    gradients = torch.autograd.grad(y, weights, torch.rand_like(y)) if weights else ()
    used = sum(int(gradient.count_nonzero()) for gradient in gradients)
    if flops < _LEAST_FLOPS_A_WEIGHT * used:
        raise UserError(
            f"uses {used:,} weights for a token, and torch counts only {flops:,} FLOPs; write its "
            "products as matmuls, so that the budget pays for them, and its tables as nn.Embedding"
        )
    return flops


def _kept_bytes(trial: _Trial, *, rows: int, length: int) -> int:
    """Count what lies between the forward and the backward pass."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage
        return tensor

    given = trial.given(rows=rows, length=length)
    given["x"].requires_grad_()
    trial.foreign.train()
    with saved_tensors_hooks(note, lambda tensor: tensor):
        trial.run(given)
    return sum(storage.nbytes() for storage in kept.values())
