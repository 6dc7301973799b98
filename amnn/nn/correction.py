"""This module holds what `amnn.adapt` or `amnn.freeze` leaves in a layer."""

import torch
from torch import Tensor

from amnn.quantization.state import FixedDtypeModule


class Correction(FixedDtypeModule):
    """A correction that makes each output `gain * output + shift`. Both go into the weights' scales and the bias.

    A `nudge` is added to the weights first, and so decides their codes.
    """

    gain: Tensor
    shift: Tensor
    nudge: Tensor | None

    def __init__(self, outputs: int, device: torch.device, nudge: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(outputs, dtype=torch.float32, device=device))
        self.register_buffer("shift", torch.zeros(outputs, dtype=torch.float32, device=device))
        self.register_buffer("nudge", nudge)

    def forward(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = weight if self.nudge is None else weight + self.nudge
        return weight * self.gain[:, None, None, None], self.shift if bias is None else bias * self.gain + self.shift
