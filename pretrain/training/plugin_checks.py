"""What running an objective shows about it, for `check-recipe` and for the verdict on a plug-in.

Its likelihood is tried on rows and predictors for which the right answer is known. A row is made of
groups of equal tokens, and each group's token is drawn uniformly from K. Given the exact posterior
of such rows, every sound likelihood or bound comes to log K for each group.
"""

import inspect
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.errors import UserError, first_line
from pretrain.data.batches import Batch, SyntheticRows
from pretrain.draws import EVALUATION_STEP, Draws, uniform
from pretrain.network.config import NetworkConfig
from pretrain.network.inputs import Inputs
from pretrain.network.transformer import LoopedTransformer
from pretrain.noise.interface import OWN_NOISE, Noise
from pretrain.noise.kinds import MASKED
from pretrain.noise.schedule import EPSILON
from pretrain.noise.uniform import Alphabet
from pretrain.objectives.interface import Denoiser, Moment, Objective, TrainingTimes
from pretrain.objectives.stand_ins import plugin_facts
from pretrain.planning.plan import Plan

TOLERANCE = 0.05
TOKENS = 8
GROUP = 4
ROWS = 4096
LENGTH = 32
_NOISE_DRAWS = 2**16
# The probability that a predictor leaves to a token that it rules out.
_SLACK = 1e-9
_WIDTH = 16
_ALPHABET = Alphabet(vocab=TOKENS + 1, mask_id=TOKENS)

# What a network was shown, and the positions that it was asked for.
_Call = tuple[Inputs, Tensor | None]


def _rows(group: int) -> Batch:
    """Return rows that begin with given tokens, fewer or more, as rows with prompts do."""
    numbers = np.arange(ROWS)
    positions = np.arange(LENGTH)
    tokens = TOKENS * uniform("tokens", numbers[:, None], positions // group)
    given = GROUP * (1 + numbers % 3)
    batch = SyntheticRows(vocab=TOKENS + 1, length=LENGTH).read(numbers)
    return replace(batch, x0=tokens.astype(np.int64), corruptible=positions >= given[:, None])


@dataclass(frozen=True, kw_only=True)
class _Predictor(Denoiser):
    """An exact predictor of groups of `group` equal tokens, whose states are its logits.

    Some bounds expect the prediction without a position's own noisy token, and `leaves_out` that.
    One that `copies` favours that token, or the one that its state was made from.
    """

    objective: Objective
    group: int
    leaves_out: bool = False
    copies: bool = False
    calls: list[_Call] = field(default_factory=list)

    def __call__(self, inputs: Inputs, positions: Tensor | None = None) -> Tensor:
        self.calls.append((inputs, positions))
        evidence = self._evidence(inputs)
        by_group = evidence.unflatten(1, (-1, self.group))
        if self.objective.pattern.is_causal:
            logits = by_group.cumsum(2)
            # A group's last token says nothing of the next one.
            logits[:, :, -1] = 0
        elif self.objective.pattern.kind == "blocks":
            logits = self._by_blocks(inputs).unflatten(1, (-1, self.group))
        else:
            logits = by_group.sum(2, keepdim=True).expand_as(by_group)
        logits = logits.flatten(1, 2)
        if self.leaves_out:
            logits = logits - evidence
        if self.copies:
            logits = F.one_hot(inputs.ids, TOKENS + 1) * math.log(TOKENS)
        states = F.pad(logits, (0, _WIDTH - logits.shape[-1]))
        if self.copies and inputs.previous is not None:
            states = inputs.previous
        return states if positions is None else states.flatten(0, 1)[positions]

    def _by_blocks(self, inputs: Inputs) -> Tensor:
        """Show a token its group: noisy within its own block, and clean in earlier ones."""
        places = torch.arange(LENGTH)
        in_group = places[:, None] // self.group == places // self.group
        blocks = places // self.objective.pattern.block_length
        clean = inputs if inputs.clean is None else replace(inputs, ids=inputs.clean)
        in_block = (in_group & (blocks[:, None] == blocks)).float() @ self._evidence(inputs)
        return in_block + (in_group & (blocks[:, None] > blocks)).float() @ self._evidence(clean)

    def _evidence(self, inputs: Inputs) -> Tensor:
        """Return log q(x_t | x0 = v) at each position [B, L, V], up to a constant."""
        sigma = torch.ones(len(inputs.ids)) if inputs.sigma is None else inputs.sigma
        t = -torch.expm1(-sigma.double()).view(len(sigma), -1) / (1 - EPSILON)
        x0 = torch.eye(TOKENS, TOKENS + 1).double().repeat(t.numel(), 1)
        times = t.clamp(_SLACK, 1 - _SLACK).repeat_interleave(TOKENS)[:, None]
        q = self.objective.noise_kind.marginal(x0, times, _ALPHABET).view(*t.shape, TOKENS, -1)
        shown = q.take_along_dim(inputs.ids[..., None, None], dim=3)[..., 0]
        relative = shown / shown.amax(2, keepdim=True).clamp(min=_SLACK**2)
        return F.pad(torch.log(relative + _SLACK).float(), (0, 1))


@torch.no_grad()
def _nll(objective: Objective, batch: Batch, **predictor: Any) -> float:
    """Return nats a token. Only the network's vocabulary head runs, and passes the logits on."""
    config = NetworkConfig(
        vocab=TOKENS + 1, mask_id=TOKENS, layers=1, width=_WIDTH, heads=1, mlp_width=_WIDTH
    )
    with torch.random.fork_rng(devices=[]):
        network = LoopedTransformer(config)
    torch.nn.init.eye_(network.output.weight)
    online = _Predictor(network, loops=1, objective=objective, **predictor)
    draws = Draws(seed=0, step=EVALUATION_STEP, rows=np.arange(ROWS), batch_size=ROWS)
    by_row = objective.likelihood_example(batch, draws).loss(online, target=None).by_row
    if by_row.shape != (ROWS,):
        raise UserError(f"its loss has `by_row` of the shape {list(by_row.shape)}, for {ROWS} rows")
    return float(by_row.double().sum()) / int(batch.corruptible.sum())


def _best_nll(objective: Objective, batch: Batch, *, group: int) -> float:
    return min(_nll(objective, batch, group=group, leaves_out=each) for each in (False, True))


def check_known_values(objective: Objective) -> str:
    """Check the likelihood under two predictors. Only the second shows times that are skewed.

    A new noise's bound may be loose for both, if its network is to predict something else.
    """
    predictors = {1: "a predictor that ignores its input", GROUP: "the exact predictor of its rows"}
    most = math.inf if objective.noise == OWN_NOISE else 1 + TOLERANCE
    ratios = []
    for group, predictor in predictors.items():
        found = _best_nll(objective, _rows(group), group=group)
        known = math.log(TOKENS) / group
        if not 1 - TOLERANCE <= found / known < most:
            raise UserError(
                f"`likelihood_example` gives {found:.3f} nats a token for {predictor}, whose NLL "
                f"is {known:.3f}; check its weights, its times and the tokens that it scores"
            )
        ratios.append(f"{found / known:.2f}")
    return f"it is {' and '.join(ratios)} times two known entropies"


def check_noise(noise: Noise) -> str:
    """Check that the corruption and the transition both follow the marginal."""
    x0 = torch.eye(TOKENS, TOKENS + 1).double()

    def marginal(t: float) -> Tensor:
        return noise.marginal(x0, x0.new_full((TOKENS, 1), t), _ALPHABET)

    def require(found: Tensor, right: Tensor, *, within: float, otherwise: str) -> None:
        if not (found - right).abs().max() <= within:
            raise UserError(otherwise)

    require(marginal(0), x0, within=1e-6, otherwise="`marginal` must leave a token alone at t = 0")
    forgets = "`marginal` must not depend on x0 at t = 1, where samplers begin"
    require(marginal(1), marginal(1)[0], within=2 * EPSILON, otherwise=forgets)
    draws = Draws(seed=0, step=0, rows=np.arange(TOKENS), batch_size=TOKENS)
    tokens = np.arange(TOKENS)[:, None].repeat(_NOISE_DRAWS, axis=1)
    for t, s in pairwise((1.0, 0.8, 0.5, 0.1, 0.0)):
        xt = torch.from_numpy(noise.corrupt(tokens, np.full((TOKENS, 1), t), draws, _ALPHABET))
        shares = F.one_hot(xt, TOKENS + 1).double().mean(1)
        differs = f"`corrupt` does not draw from `marginal` at t = {t}"
        require(shares, marginal(t), within=2.5 * _NOISE_DRAWS**-0.5, otherwise=differs)
        clean, noisy = marginal(t).nonzero().T
        laws = noise.transition(x0[clean], noisy[:, None], t, s, _ALPHABET)
        xs = torch.zeros_like(x0).index_add(0, clean, marginal(t)[clean, noisy, None] * laws)
        differs = f"given the true token, `transition` must lead from `marginal` at {t} to {s}"
        require(xs, marginal(s), within=1e-5, otherwise=differs)
    return "its corruption and its samplers' transition follow its marginal"


def check_hidden_tokens(objective: Objective) -> str:
    """Check that no scored token is seen, on independent tokens that cannot be predicted."""
    batch = _rows(group=1)
    copied = _nll(objective, batch, group=1, copies=True)
    copying_helps = copied < (1 - TOLERANCE) * _best_nll(objective, batch, group=1)
    if copying_helps or (objective.noise_kind is MASKED and _shows_scored_tokens(objective, batch)):
        raise UserError(
            "`likelihood_example` lets the network see tokens that it scores; hide each of them "
            "in the inputs"
        )
    return "its likelihood shows the network no token that it scores"


def _shows_scored_tokens(objective: Objective, batch: Batch) -> bool:
    """Say whether the network's inputs change when only the scored tokens do."""
    before: list[_Call] = []
    _nll(objective, batch, group=1, calls=before)
    for number, (inputs, positions) in enumerate(before):
        if positions is None:
            # A pass that makes a state shows in the `previous` of the pass that reads it.
            continue
        x0 = batch.x0.copy()
        x0.flat[positions.numpy()] += 1
        after: list[_Call] = []
        _nll(objective, replace(batch, x0=x0 % TOKENS), group=1, calls=after)
        changed, _ = after[number]
        for name, shown in vars(inputs).items():
            # The network keeps each block's clean ids from it.
            if (
                name != "clean"
                and shown is not None
                and not torch.equal(shown, getattr(changed, name))
            ):
                return True
    return False


@contextmanager
def explained(objective: Objective) -> Iterator[None]:
    """Turn a crash into a message, with the last line of the objective's file that it passed."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:
        file = inspect.getsourcefile(type(objective))
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        place = f" at line {frames[-1].lineno} of {file}" if frames else ""
        cause = first_line(error)
        raise UserError(
            f"{objective.kind} fails{place} with {type(error).__name__}: {cause}; check the "
            "types and shapes of what it returns"
        ) from None


def plugin_findings(plan: Plan) -> dict[str, Any]:
    """Return what a finished run's summary says of its objective, if that is a plug-in."""
    objective = plan.recipe.objective
    facts = plugin_facts(objective)
    if facts is None:
        return {}
    findings: dict[str, Any] = {"ignores_times": _ignores_times(plan)}
    if facts.has_own_likelihood:
        findings["likelihood_problem"] = _likelihood_problem(objective)
    return findings


def _likelihood_problem(objective: Objective) -> str | None:
    try:
        with explained(objective):
            check_hidden_tokens(objective)
            check_known_values(objective)
            if isinstance(noise := objective.noise_kind, Noise):
                check_noise(noise)
    except UserError as error:
        return str(error)
    return None


def _ignores_times(plan: Plan) -> bool:
    """Say whether the objective has the key `times`, and yet no value of it changes an example."""
    objective = plan.recipe.objective
    if not isinstance(objective, TrainingTimes):
        return False
    batch_size = plan.recipe.batch.size
    rows = np.arange(batch_size)[:8]
    batch = plan.training_rows().read(rows)

    def tensors_under(times: tuple[float, float]) -> list[Tensor]:
        skewed = objective.model_copy(update={"times": times})
        draws = skewed.training_draws(Draws(0, step=1, rows=rows, batch_size=batch_size))
        moments = [Moment(progress, coin=0.5) for progress in (0.1, 0.5, 0.9)]
        return _tensors_in([skewed.example(batch, draws, moment) for moment in moments])

    early = tensors_under((1.0, 8.0))
    late = tensors_under((8.0, 1.0))
    return len(early) == len(late) and all(map(torch.equal, early, late))


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    parts = vars(value) if is_dataclass(value) else value
    if isinstance(parts, dict):
        parts = list(parts.values())
    if isinstance(parts, list | tuple):
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return []
