"""A base for modules whose tensors are exact state, not weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class FixedDtypeModule(nn.Module):
    """Follows moves between devices and ignores casts: `.half()` would round tables and ranges."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(move, recurse)

    def _keep_dtypes(self, state_dict: dict[str, Any], prefix: str) -> None:
        """For `load_state_dict(assign=True)`, which would adopt a checkpoint's casts."""
        for name, own in (*self._parameters.items(), *self._buffers.items()):
            if own is not None and isinstance(state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = state_dict[prefix + name].to(own.dtype)
