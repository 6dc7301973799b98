"""`amnn.bypassed`."""

from contextlib import AbstractContextManager

from torch import nn

from .nn.approximate import approximate_layers
from .nn.running import in_float


def bypassed(model: nn.Module) -> AbstractContextManager[None]:
    """Inside, the model's approximate layers multiply in float. Ranges stand still and corrections do not apply."""
    approximate_layers(model)
    return in_float(model)
