"""A check that a loss reaches only the network's weights. No other would be trained or saved."""

from torch import Tensor, nn

from data_pipeline.errors import UserError


def require_own_weights(loss: Tensor, network: nn.Module) -> None:
    own = set(map(id, network.parameters()))
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        # Only a node that accumulates a leaf's gradient has a variable.
        leaf = getattr(node, "variable", None)
        if leaf is not None and id(leaf) not in own:
            raise UserError(
                f"the objective's loss reaches a weight of the shape {list(leaf.shape)} that is "
                "not the network's, so the run would neither train nor save it. Use only the "
                "network's weights, or freeze that one with requires_grad_(False)"
            )
