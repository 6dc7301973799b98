"""This module holds the integer network, which runs a list of steps."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amnn.deploy.integer.steps import Step
from amnn.native.internals import tree_map_only
from amnn.storage.files import check_version

INTEGER_VERSION = 2


class IntegerModel(nn.Module):
    """What `amnn.integerize` returns. Between its first step and its last, every tensor is int32.

    `narrowest_accumulators` has, for each layer, the bits that its sums of table entries needed on the batches.
    """

    version: Tensor
    result: Any = None  # what the model returns, with each tensor's position among the `outputs` in its place

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[int],
        input_shape: Sequence[int],
        narrowest: dict[str, int],
        result: Any,
    ) -> None:
        super().__init__()
        self.result = result
        self.steps: Any = nn.ModuleList(steps)
        self.outputs = list(outputs)
        self.input_shape = list(input_shape)
        self.narrowest_accumulators = narrowest
        self.register_buffer("version", torch.tensor(INTEGER_VERSION))
        self._keeps_all = False

    def with_every_value(self) -> "IntegerModel":
        """Returns a view whose result is a dictionary of every step's."""
        view = copy.copy(self)
        view._keeps_all = True
        return view

    def forward(self, x: Tensor) -> Any:
        if list(x.shape[1:]) != self.input_shape:
            raise ValueError(
                f"the model was integerized for inputs of shape {['N', *self.input_shape]}, not {list(x.shape)}"
            )
        values = {-1: x}
        last_use = {source: n for n, step in enumerate(self.steps) for source in step.inputs}
        for number, step in enumerate(self.steps):
            values[number] = step(*(values[source] for source in step.inputs))
            for source in () if self._keeps_all else set(step.inputs):
                if last_use[source] == number:
                    del values[source]
        results = tuple(values[number] for number in self.outputs)
        if self._keeps_all:
            return values
        if self.result is None:  # in models of version 1
            return results[0] if len(results) == 1 else results
        return tree_map_only(int, results.__getitem__, self.result)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        check_version(int(state_dict.get(f"{prefix}version", INTEGER_VERSION)), INTEGER_VERSION, "the integer model")
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        check_version(int(self.version), INTEGER_VERSION, "the integer model")
