"""A base for modules whose tensors are exact state, not weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class FixedDtypeModule(nn.Module):
    """Follows moves between devices and ignores casts: `.half()` would round tables and ranges."""

    _constants: tuple[str, ...] = ()

    def register_constant(self, name: str, value: Tensor | None, persistent: bool = False) -> None:
        """A buffer that `buffers()` does not list, since weight averaging would round it."""
        self.register_buffer(name, value, persistent)
        vars(self)[name], self._constants = self._buffers.pop(name), (*self._constants, name)

    @contextmanager
    def _constants_as_buffers(self) -> Iterator[None]:
        self._buffers.update({name: vars(self).pop(name) for name in self._constants})
        try:
            yield
        finally:
            vars(self).update({name: self._buffers.pop(name) for name in self._constants})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        with self._constants_as_buffers():
            return super()._apply(move, recurse)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        with self._constants_as_buffers():
            super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        with self._constants_as_buffers():
            # With `assign=True`, the module would adopt a checkpoint's casts.
            for name, own in (*self._parameters.items(), *self._buffers.items()):
                if own is not None and isinstance(state_dict.get(prefix + name), Tensor):
                    state_dict[prefix + name] = state_dict[prefix + name].to(own.dtype)
            super()._load_from_state_dict(state_dict, prefix, *arguments)
