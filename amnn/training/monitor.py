"""This module writes what a run tells its user: the console, train.log and TensorBoard."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from amnn.multipliers.base import BaseMultiplier


def error_heat_map(multiplier: BaseMultiplier) -> Tensor:
    """Returns the table less the exact product as an RGB image: red above, blue below, and a row per activation."""
    error = multiplier.errors().float()
    error = error / error.abs().max().clamp(min=torch.finfo(error.dtype).tiny)
    image = torch.stack([1 + error.clamp(max=0), 1 - error.abs(), 1 - error.clamp(min=0)])
    return torch.nn.functional.interpolate(image[None], size=(256, 256))[0]


class Monitor:
    """A run's log. Without a folder it is silent, as all ranks but the first are."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._events = None if folder is None else SummaryWriter(folder)

    def say(self, text: str) -> None:
        if self._folder is not None:
            tqdm.write(text)
            with (self._folder / "train.log").open("a", encoding="utf-8") as file:
                file.write(text + "\n")

    def scalar(self, name: str, value: float, step: int) -> None:
        if self._events is not None:
            self._events.add_scalar(name, value, step)

    def tables(self, multipliers: dict[str, BaseMultiplier], step: int) -> None:
        if self._events is not None:
            for name, multiplier in multipliers.items():
                if multiplier.has_table:
                    self._events.add_image(f"table_error/{name}", error_heat_map(multiplier), step)
                    self.scalar(f"table_mae/{name}", multiplier.metrics().mae, step)

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
