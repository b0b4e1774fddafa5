"""Absolute positions, for tasks where rotary offsets do not say enough."""

import torch
from torch import Tensor, nn

from .config import NetworkConfig


class AbsolutePositions(nn.Module):
    """One vector for each position, or the sum of a Sudoku cell's row, column and box vectors."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.sudoku = config.positions == "sudoku"
        self.weight = nn.Parameter(torch.empty(27 if self.sudoku else config.length, config.width))
        nn.init.uniform_(self.weight, -(config.width**-0.5), config.width**-0.5)

    def forward(self, h: Tensor, index: Tensor) -> Tensor:
        """For the positions [B or 1, L] of h."""
        if not self.sudoku:
            return h + self.weight[index]
        row = index // 9
        column = index % 9
        box = row // 3 * 3 + column // 3
        return h + self.weight[row] + self.weight[9 + column] + self.weight[18 + box]
