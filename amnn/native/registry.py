"""This module registers functions as the operators `torch.ops.amnn.*`, which only tracing needs to go through."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch

from amnn.native.internals import is_plain

LIBRARY = torch.library.Library("amnn", "FRAGMENT")


def _check_devices(name: str, arguments: Sequence[Any]) -> None:
    """Refuses tensors on different devices, since a kernel that got such an address would end the process."""
    devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
    if len(devices) > 1:
        places = " and some on the device ".join(sorted(map(str, devices)))
        raise ValueError(f"some tensors of {name} are on the device {places}; move the model and its input to one")


def operator(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function that allocates its outputs, and fills them if its first argument says that there is data.

    The result takes the other arguments. It calls the function at once on plain tensors, and otherwise the operator.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__

        def checked(real: bool, *arguments: Any) -> Any:
            _check_devices(name, arguments)
            return function(real, *arguments)

        LIBRARY.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
        LIBRARY.impl(name, partial(checked, True), "CompositeExplicitAutograd")
        torch.library.register_fake(f"amnn::{name}", lambda *arguments: checked(False, *arguments), lib=LIBRARY)
        registered = getattr(torch.ops.amnn, name).default

        @wraps(function)
        def call(*arguments: Any) -> Any:
            return checked(True, *arguments) if is_plain(*arguments) else registered(*arguments)

        return call

    return register
