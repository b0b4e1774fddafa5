"""All that changes as a run learns: the engine's weights and moments, and their two averages."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from pretrain.device import prefers_bf16
from pretrain.draws import torch_seed
from pretrain.losses.plain import require_own_weights
from pretrain.network.foreign import own_losses
from pretrain.network.inputs import to_device
from pretrain.network.transformer import LoopedTransformer
from pretrain.objectives.interface import Denoiser, Example
from pretrain.objectives.stand_ins import is_plugin
from pretrain.planning.plan import Plan
from pretrain.planning.schedule import Step
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile
from pretrain.training.step.accumulation import Accumulator, foreign_part
from pretrain.training.step.attention import DEFAULT, attention_backend
from pretrain.training.step.engine import MOMENTS, Engine, Update
from pretrain.training.step.gradient_check import Setup, checked_setup
from pretrain.training.step.partition import Replica

logger = logging.getLogger(__name__)

# The whole tensor for a part of the state ("weights", "ema"...) and a parameter's name.
Stored = Callable[[str, str], Tensor]


def initial_network(plan: Plan, device: torch.device) -> LoopedTransformer:
    torch.manual_seed(torch_seed(plan.recipe.seed, "initial weights"))
    with device:
        return LoopedTransformer(plan.network)


def precision_on(device: torch.device, deepspeed: DeepSpeedFile) -> str:
    return deepspeed.precision(bf16_device=prefers_bf16(device))


def _fastest_setup(
    plan: Plan, deepspeed: DeepSpeedFile, device: torch.device, attention: str
) -> Setup:
    compiled = plan.recipe.engine.compile
    if compiled is None:
        # The compiler chooses its kernels by timing them, which is not deterministic.
        compiled = device.type == "cuda" and not plan.recipe.deterministic
    return Setup(shortcuts=deepspeed.sums_on_each_rank, compiled=compiled, attention=attention)


class Learner:
    """The averages are float32, since bf16 would round their small updates away."""

    def __init__(
        self,
        plan: Plan,
        deepspeed: DeepSpeedFile,
        split: BatchSplit,
        ranks: Ranks,
        stored: Stored | None = None,
        attention: str = DEFAULT,
    ) -> None:
        self._plan = plan
        self._ranks = ranks
        recipe = plan.recipe
        self.precision = precision_on(ranks.device, deepspeed)
        self.setup = checked_setup(
            _fastest_setup(plan, deepspeed, ranks.device, attention),
            plan.network,
            getattr(torch, self.precision),
            ranks,
        )
        network = initial_network(plan, ranks.device)
        if stored is not None:
            network.load_weights({name: stored("weights", name) for name in network.weights()})
        if recipe.engine.activation_checkpointing:
            network.recompute_activations()
        self.setup.apply_to(network)
        foreign = foreign_part(network)
        if foreign and self.setup.shortcuts:
            logger.info("the step takes no shortcuts, because %s", foreign)
        # Code that is not ours may use a weight from anywhere.
        self._checks_weights = bool(foreign) or is_plugin(recipe.objective.kind)
        self._network = network
        accumulator = None
        if deepspeed.sums_on_each_rank:
            accumulator = Accumulator(network, shortcuts=self.setup.shortcuts)
            self._network = accumulator.working_copy
        config = deepspeed.filled(
            recipe, split, self.precision, plan.parameters, compiled=self.setup.compiled
        )
        self._engine = Engine(network, recipe.optimizer, config, ranks, accumulator)
        self.updates = 0
        try:
            self._make_averages()
        except BaseException:
            # The caller gets no learner to close.
            self.close()
            raise

    def _make_averages(self) -> None:
        plan = self._plan
        self.partition = self._engine.partition
        self.muon = self._engine.muon
        self.state = self._engine.state()
        self._target = None
        self.state["ema"] = [weights.clone() for weights in self.state["weights"]]
        if plan.recipe.objective.uses_target:
            self.state["target"] = [weights.clone() for weights in self.state["weights"]]
            self._target = Replica(plan.network, self.partition, self._engine.dtype)
            self._target.fill(self.state["target"])
            self.setup.apply_to(self._target.network)

    def rehearse(self, examples: Sequence[Example], loops: int) -> None:
        """Take a step that changes no weight, to meet the run's peak memory at its start."""
        tokens = self._plan.recipe.model.length
        losses = self._losses(examples, step=0, loops=loops, tokens=tokens)
        with attention_backend(self.setup.attention):
            self._engine.update(losses, tokens=tokens, lr=0.0, norm_limit=math.inf)
        for name in MOMENTS:
            for moment in self.state[name]:
                moment.zero_()
        self._engine.set_update_count(0)

    def restore(self, stored: Stored, updates: int) -> None:
        """Take up the stored state. The network already has the weights, in its own precision."""
        for part, sharded in self.state.items():
            self.partition.scatter(sharded, partial(stored, part))
        self.updates = updates
        self._engine.set_update_count(updates)
        if self._target is not None:
            self._target.fill(self.state["target"])

    def learn(
        self,
        examples: Sequence[Example],
        step: Step,
        tokens: int,
        lr: float,
        norm_limit: float = math.inf,
    ) -> Update:
        """A step whose gradient norm is above the limit makes no update."""
        recipe = self._plan.recipe
        losses = self._losses(examples, step=step.number, loops=step.loops, tokens=tokens)
        with attention_backend(self.setup.attention):
            update = self._engine.update(losses, tokens=tokens, lr=lr, norm_limit=norm_limit)
        if update.applied:
            self.updates += 1
            # An early average forgets faster, or it would stay near the initial weights.
            early_decay = (1 + self.updates) / (10 + self.updates)
            self._average("ema", decay=min(recipe.ema.eval, early_decay))
        if self._target is not None:
            rate = recipe.ema.target if update.applied else 1.0
            decay = recipe.objective.target_decay(step.moment.progress, step.progress_after, rate)
            if decay < 1:
                self._average("target", decay)
                self._target.fill(self.state["target"])
        return update

    def _losses(
        self, examples: Sequence[Example], *, step: int, loops: int, tokens: int
    ) -> list[Callable[[], Tensor]]:
        seed = self._plan.recipe.seed
        ranks = self._ranks
        generator = torch.default_generator
        if ranks.device.type == "cuda":
            generator = torch.cuda.default_generators[ranks.device.index]
        online = Denoiser(self._network, loops)
        target = None if self._target is None else Denoiser(self._target.network, loops)

        def loss(index: int) -> Tensor:
            generator.manual_seed(torch_seed(seed, "dropout", step, ranks.rank, index))
            with own_losses(self._network) as by_row:
                total = to_device(examples[index], ranks.device).loss(online, target).total
            if by_row:
                # Divided by the tokens, this becomes a mean over the global batch's rows.
                total = total + torch.cat(by_row).sum() * tokens / self._plan.recipe.batch.size
            if self._checks_weights and index == 0:
                require_own_weights(total, own=self._network.parameters())
            return total

        return [partial(loss, index) for index in range(len(examples))]

    def _average(self, part: str, decay: float) -> None:
        for average, weights in zip(self.state[part], self.state["weights"], strict=True):
            average.lerp_(weights, 1 - decay)

    def network_of(self, part: str) -> LoopedTransformer:
        """Make a plain copy with the "weights" or their "ema", in the training precision."""
        replica = Replica(self._plan.network, self.partition, self._engine.dtype)
        return replica.fill(self.state[part])

    def averaged_weights(self) -> dict[str, Tensor]:
        """Return the evaluation average in float32 on rank 0, and nothing on the others."""
        names = list(self.partition.shapes)
        wholes = self.partition.gather([(self.state["ema"], name) for name in names], to=0)
        return {names[index]: whole.cpu() for index, whole in enumerate(wholes)}

    def close(self) -> None:
        self._engine.close()
