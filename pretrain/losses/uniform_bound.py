"""The bound of uniform diffusion at one position, without a second vocabulary-wide tensor."""

from dataclasses import dataclass

from torch import Tensor

from pretrain.losses.divergences import Gradient, Scores, add_at


@dataclass(frozen=True)
class UniformBound:
    """sum_j [H_j - R_j + R_j log(R_j / H_j)], with R = a / a_i, H = b / b_i and i = x_t, where

        a = K alpha onehot(x0) + 1 - alpha,    b = K alpha q + 1 - alpha.

    It is computed from g = log(b / (1 - alpha)), which is small wherever q is, so that the sums
    over K tokens do not cancel. With `leave_one_out`, q first loses the evidence of x_t.
    """

    x0: Tensor
    xt: Tensor
    alpha: Tensor
    size: int
    leave_one_out: bool = False

    def arguments(self, chunk: slice) -> tuple[Tensor, Tensor, Tensor, int, bool]:
        x0 = self.x0[chunk, None]
        xt = self.xt[chunk, None]
        alpha = self.alpha[chunk, None].double()
        return x0, xt, alpha, self.size, self.leave_one_out

    @staticmethod
    def formula(
        log_q: Tensor, x0: Tensor, xt: Tensor, alpha: Tensor, size: int, leave_one_out: bool
    ) -> Scores:
        odds = size * alpha / (1 - alpha)
        if leave_one_out:
            log_q = add_at(log_q, xt, -odds.log1p().to(log_q.dtype)).log_softmax(1)
        q = log_q.exp_()
        scaled = q * odds.to(q.dtype)
        # From here a and b are in units of 1 - alpha, which R and H do not depend on.
        a_i = 1 + odds * (x0 == xt)
        b_i = 1 + scaled.gather(1, xt).double()
        b_0 = 1 + scaled.gather(1, x0).double()
        total = size + odds
        sum_g = scaled.log1p().sum(1, keepdim=True)
        values = total * (1 / b_i - 1 / a_i + (b_i / a_i).log() / a_i)
        values += ((1 + odds) * odds.log1p() - odds * b_0.log() - sum_g) / a_i

        def gradient() -> Gradient:
            # q_j dloss/dq_j, times a_i.
            pull = scaled.div_(1 + scaled).neg_()
            pull = add_at(pull, xt, (total * (1 - a_i / b_i) * (1 - 1 / b_i)).to(q.dtype))
            pull = add_at(pull, x0, (odds * (1 / b_0 - 1)).to(q.dtype))
            return Gradient(pull.addcmul_(q, -pull.sum(1, keepdim=True)), 1 / a_i[:, 0].to(q.dtype))

        return values[:, 0].to(q.dtype), gradient
