"""Registers functions as the operators `torch.ops.amnn.*`, which only tracing needs to go through."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from .internals import is_plain

LIBRARY = torch.library.Library("amnn", "FRAGMENT")


def operator(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a function that allocates its outputs, and fills them if its first argument says that tensors hold data.

    The result takes the other arguments. It calls the function at once on plain tensors, and otherwise the operator.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__
        LIBRARY.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
        LIBRARY.impl(name, partial(function, True), "CompositeExplicitAutograd")
        torch.library.register_fake(f"amnn::{name}", lambda *arguments: function(False, *arguments), lib=LIBRARY)
        registered = getattr(torch.ops.amnn, name).default

        @wraps(function)
        def call(*arguments: Any) -> Any:
            return function(True, *arguments) if is_plain(*arguments) else registered(*arguments)

        return call

    return register
