"""Block diffusion (BD3-LM, arXiv 2503.09573): MDLM within each block b, from left to right.

    loss = sum over b and masked i in b of -log f(x_t^b, x0^<b)_i[x0_i] / t_b

One pass over a doubled row trains all blocks; see `pretrain.network.doubled_row`.
"""

from pretrain.data.batches import Batch
from pretrain.draws import Draws
from pretrain.noise import schedule
from pretrain.objectives.interface import Example, Moment
from pretrain.objectives.masked_diffusion import MaskedDiffusion, block_shares, masked_at, nelbo


class BlockDiffusion(MaskedDiffusion):
    """A recipe asks for it by the kind `masked_diffusion` with a `block_length`."""

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        size = self.pattern.block_length
        if size == 1:
            # Every token is then masked, and the loss is an exact left-to-right likelihood.
            return self.likelihood_example(batch, draws)
        batch = self.in_blocks(batch)
        t_b = schedule.training_time(self.time_quantile(block_shares(draws, batch.length, size)))
        t = t_b.repeat(size, axis=1)[:, : batch.length]
        return nelbo(batch, masked_at(batch, draws, t), t)
