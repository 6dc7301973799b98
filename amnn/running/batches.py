"""This module decides how a batch reaches a model, for every function of amnn that takes batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from amnn.running.modes import evaluating, in_float, model_device

Forward = Callable[[nn.Module, Any], Any]

_FORMS = (
    "A batch is a tensor, an (input, label) pair, ((input, input, ...), label), a mapping of the model's keyword "
    "arguments, or a list of images. For anything else pass forward=lambda model, batch: ..."
)


def structure(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {structure(item)}" for key, item in list(value.items())[:8]) + "}"
    if isinstance(value, tuple | list):
        items = ", ".join([*map(structure, value[:4]), *(["..."] if len(value) > 4 else [])])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return type(value).__name__


def moved_to(value: Any, device: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if type(value) in (tuple, list):
        return type(value)(moved_to(item, device) for item in value)
    return {key: moved_to(item, device) for key, item in value.items()} if type(value) is dict else value


class Feed(NamedTuple):
    """One batch with the way to pass it. Calling it runs a model."""

    batch: Any
    forward: Forward

    def __call__(self, model: nn.Module) -> Any:
        try:
            return self.forward(model, moved_to(self.batch, model_device(model)))
        except (TypeError, RuntimeError, AttributeError, LookupError, AssertionError) as error:
            error.args = (f"{error}\nThe model was given {structure(self.batch)}. {_FORMS}",)
            raise


def whole(model: nn.Module, batch: Any) -> Any:
    return model(batch)


def _spread(model: nn.Module, batch: Any) -> Any:
    return model(**batch) if isinstance(batch, Mapping) else model(*batch)


def _of_input(x: Any) -> list[Feed]:
    if isinstance(x, Mapping):
        return [Feed(dict(x), _spread), Feed(x, whole)]
    if isinstance(x, tuple | list):
        return [Feed(x, _spread), Feed(list(x), whole)]
    if not isinstance(x, Tensor):
        raise TypeError(f"cannot pass {structure(x)} to the model. {_FORMS}")
    return [Feed(x, whole)]


def _readings(batch: Any) -> list[Feed]:
    """Returns the ways to pass a batch, the likeliest first."""
    if not (isinstance(batch, tuple | list) and batch):
        return _of_input(batch)
    if len(batch) == 2 and not (isinstance(batch[1], Tensor) and batch[1].is_floating_point() and batch[1].dim() == 3):
        return _of_input(batch[0])
    return _of_input(batch[0]) + (_of_input(batch) if all(isinstance(item, Tensor) for item in batch) else [])


def _first_that_runs(model: nn.Module, readings: list[Feed]) -> int:
    """Returns the position of the first reading that the model takes.

    If none runs, the first one gives the error later.
    """
    for number, reading in enumerate(readings if len(readings) > 1 else ()):
        try:
            with in_float(model), evaluating(model):
                reading(model)
        except Exception:  # a model can refuse an input in any way
            continue
        return number
    return 0


def each_feed(model: nn.Module, batches: Iterable[Any], forward: Forward | None = None) -> Iterator[Feed]:
    """Yields each batch with the way to pass it.

    A tensor or a mapping is one batch. Among several readings of a batch, a trial run decides.
    """
    chosen: dict[tuple[Any, ...], int] = {}
    for batch in [batches] if isinstance(batches, Tensor | Mapping) else batches:
        if isinstance(batch, Feed) or forward is not None:
            yield batch if isinstance(batch, Feed) else Feed(batch, forward or whole)
            continue
        readings = _readings(batch)
        key = tuple((type(feed.batch), feed.forward) for feed in readings)
        if key not in chosen:
            chosen[key] = _first_that_runs(model, readings)
        yield readings[chosen[key]]


def example_feed(model: nn.Module, example: Any, forward: Forward | None = None) -> Feed:
    """Returns an example as a feed.

    It is a batch, but a tuple counts as the model's arguments if the model takes it so.
    """
    if isinstance(example, Feed) or forward is not None:
        return next(each_feed(model, [example], forward))
    readings = [Feed(example, _spread if isinstance(example, tuple) else whole)]
    if isinstance(example, Mapping | tuple | list):
        with suppress(TypeError):
            readings += _readings(example)
    return readings[_first_that_runs(model, readings)]
