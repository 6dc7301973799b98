"""`amnn.bypassed`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .nn.approximate import approximate_layers


@contextmanager
def bypassed(model: nn.Module) -> Iterator[None]:
    """Inside, the model's approximate layers multiply in float. Ranges stand still and corrections do not apply."""
    before = {layer: layer.is_bypassed for layer in approximate_layers(model).values()}
    try:
        for layer in before:
            layer.is_bypassed = True
        yield
    finally:
        for layer, was in before.items():
            layer.is_bypassed = was
