"""This module makes classes at run time that put one of amnn's classes in front of a user's, and can be pickled."""

from functools import wraps
from typing import Any

from torch import nn

OWN_LAYER_PACKAGES = "amnn.nn", "amnn.conversion", "amnn.fusion"

_classes: dict[tuple[type, ...], type] = {}


def new_instance(*bases: type) -> Any:
    """Returns an empty instance of the class with these bases, which pickle then fills."""
    return object.__new__(combined_class(*bases))


def combined_class(*bases: Any) -> type:
    """Returns the class with these bases. It has the name of the first one that is not amnn's."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_instance, bases, self.__getstate__()

    if bases not in _classes:
        named_after = next((base for base in bases if not base.__module__.startswith(OWN_LAYER_PACKAGES)), bases[-1])
        members: dict[str, Any] = {"__reduce_ex__": reduce, "__module__": __name__}
        if getattr(bases[0], "passes_arguments_on", False) and len(bases) > 1:
            members["forward"] = _with_signature(bases[0].forward, bases[1].forward)
        _classes[bases] = type(named_after.__name__, bases, members)
    return _classes[bases]


def _with_signature(forward: Any, original: Any) -> Any:
    """Returns `forward` with the original's signature, from which Hugging Face reads what a model takes."""

    @wraps(original)
    def wrapper(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        return forward(self, *arguments, **options)

    return wrapper
