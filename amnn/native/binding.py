"""This module loads a native library, and checks that Python and C agree on its structs."""

import ctypes
from typing import Any

from amnn.native import structs
from amnn.native.build import BuildError, Recipe, build


def _argument_type(kind: Any) -> Any:
    return ctypes.POINTER(kind) if issubclass(kind, ctypes.Structure) else kind


def load(recipe: Recipe) -> Any:
    """Builds the library, compares its structs with Python's, and gives its functions their types."""
    library = ctypes.CDLL(str(build(recipe)))
    interface = recipe.interface
    library.field_layouts.restype = ctypes.POINTER(ctypes.c_int64 * 3)
    layouts_in_c = library.field_layouts()
    for position, (name, _, expected) in enumerate(interface.layouts()):
        layout = tuple(layouts_in_c[position])
        if layout != expected:
            raise BuildError(f"{name} has the offset, size and kind {layout} in C, but not in Python")
    for functions, result_type in ((interface.commands, ctypes.c_int), (interface.questions, ctypes.c_int64)):
        for name, kinds in functions.items():
            function = getattr(library, name)
            function.restype = result_type
            function.argtypes = [_argument_type(kind) for kind in (structs.Device, *kinds)]
    return library
