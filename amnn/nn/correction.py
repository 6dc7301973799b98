"""What `amnn.adapt` leaves in a layer."""

import torch
from torch import Tensor

from ..quantization.state import FixedDtypeModule


class Correction(FixedDtypeModule):
    """Each output becomes `gain * output + shift`. They go into the weights' scales and the bias."""

    gain: Tensor
    shift: Tensor

    def __init__(self, outputs: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(outputs, dtype=torch.float32, device=device))
        self.register_buffer("shift", torch.zeros(outputs, dtype=torch.float32, device=device))

    def forward(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return weight * self.gain[:, None, None, None], self.shift if bias is None else bias * self.gain + self.shift
