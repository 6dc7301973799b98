"""This module holds a base for modules whose tensors are exact state, not weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from amnn.native.internals import are_plain_types


class FixedDtypeModule(nn.Module):
    """Follows moves between devices and ignores casts: `.half()` would round tables and ranges.

    Its values outlast `to_empty` and a stay on the meta device, since a float checkpoint could not bring them back.
    """

    _constants: tuple[str, ...] = ()

    def register_constant(self, name: str, value: Tensor | None, persistent: bool = False) -> None:
        """Registers a buffer that `buffers()` does not list, since weight averaging would round it."""
        self.register_buffer(name, value, persistent)
        vars(self)[name] = self._buffers.pop(name)
        self._constants = (*self._constants, name)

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
            before = {name: x.detach() for name, x in self._own().items() if not x.is_meta}
            before |= vars(self).pop("_before_meta", {})
            super()._apply(move, recurse)
            for name, x in self._own().items():
                values = before.get(name)
                if values is None:
                    continue
                if x.is_meta:
                    vars(self).setdefault("_before_meta", {})[name] = values
                elif not are_plain_types([x, values]) or x.data_ptr() != values.data_ptr():
                    x.detach().copy_(values)
        return self

    def _own(self) -> dict[str, Tensor]:
        return {name: x for name, x in (*self._parameters.items(), *self._buffers.items()) if x is not None}

    def _save_to_state_dict(self, *arguments: Any) -> None:
        with self._constants_as_buffers():
            super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        with self._constants_as_buffers():
            # With `assign=True`, the module would adopt a checkpoint's casts.
            for name, present in self._own().items():
                if isinstance(state_dict.get(prefix + name), Tensor):
                    state_dict[prefix + name] = state_dict[prefix + name].to(present.dtype)
            super()._load_from_state_dict(state_dict, prefix, *arguments)


def leave_meta(model: nn.Module) -> None:
    """Brings the exact state that was moved to the meta device back, to the CPU."""
    for module in model.modules():
        if "_before_meta" in vars(module):
            module.to_empty(device="cpu", recurse=False)
