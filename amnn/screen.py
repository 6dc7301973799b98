"""`amnn.screen`."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from tqdm import tqdm

from .adapt import adapt
from .calibrate import Calibration, check_method
from .convert import convert
from .multipliers import exact
from .multipliers.base import BaseMultiplier
from .nn.approximate import ApproximateLayer, approximate_layers
from .nn.batches import Forward, each_feed
from .nn.running import evaluating

Metric = Callable[[nn.Module], float]


@dataclass(frozen=True)
class Screened:
    """One multiplier's scores. `adapted` is None for a table with nothing that weights could use."""

    swapped: float
    adapted: float | None


class Trial:
    """A calibrated copy of a model, whose layers try out multipliers."""

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        keep: str | Iterable[str],
        method: str,
        percentile: float,
        forward: Forward | None = None,
    ) -> None:
        check_method(method, percentile)
        self.model, patterns = copy.deepcopy(model), [keep] if isinstance(keep, str) else list(keep)
        if not any(isinstance(module, ApproximateLayer) for module in self.model.modules()):
            convert(self.model, exact(), kinds="all")
        self.layers, self.inputs = approximate_layers(self.model), list(each_feed(self.model, batches, forward))
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in self.layers):
                raise ValueError(f"the keep pattern {pattern!r} matches no approximate layer")
        self.open = [name for name in self.layers if not any(fnmatchcase(name, pattern) for pattern in patterns)]
        if not self.open:
            raise ValueError("the keep patterns leave no layer to try a multiplier in")
        self._quants = {name: layer.quant for name, layer in self.layers.items()}
        self._calibration, self._method = Calibration(self.model, self.inputs, histograms=True), (method, percentile)
        for name, layer in self.layers.items():
            self._calibration.apply(name, layer, *self._method)

    def use(self, multipliers: Mapping[str, BaseMultiplier], fitted: bool) -> None:
        """By layer. If `fitted`, weights choose their columns and are clipped; if not, they lie on a uniform grid."""
        for name, multiplier in multipliers.items():
            layer, quant = self.layers[name], self._quants[name]
            options = quant.fitted() if fitted else quant.uniform(), layer.gradient, layer.kernel
            layer.configure(multiplier, *options, layer.activation_range.bounds.device)
            layer.set_correction(None)
            self._calibration.apply(name, layer, *self._method)

    def score(self, metric: Metric) -> float:
        with evaluating(self.model):
            return float(metric(self.model))


def is_usable(multiplier: BaseMultiplier, name: str) -> bool:
    try:
        multiplier.check_columns()
    except ValueError as error:
        warnings.warn(f"{name} cannot be adapted: {error}", stacklevel=3)
        return False
    return True


def screen(
    model: nn.Module,
    multipliers: Mapping[str, BaseMultiplier],
    batches: Iterable[Any],
    metric: Metric,
    *,
    keep: str | Iterable[str] = (),
    method: str = "percentile",
    percentile: float = 99.9,
    forward: Forward | None = None,
    compensate: bool = False,
) -> dict[str, Screened]:
    """Scores a trained model with each multiplier, as swapped in and as adapted, without a gradient step.

    To adapt, weights take the `table` scheme, ranges are clipped as learned ones start, and `adapt` corrects the rest.

    Args:
        model: it does not change. Convert it first to choose the layers and their options.
        batches: for calibration and adaptation, as `calibrate` takes them. Keep them apart from the metric's data.
        metric: gets a model in eval mode and returns its score.
        keep: patterns for layers that keep the multiplier they have.
        method: as for `calibrate`, like `percentile` and `forward`.
        compensate: as for `adapt`.
    """
    trial, results = Trial(model, batches, keep, method, percentile, forward), {}
    for name, given in tqdm(multipliers.items(), desc="screening", leave=False, disable=None):
        everywhere, adapted = dict.fromkeys(trial.open, copy.deepcopy(given)), None
        for layer in trial.layers.values():
            layer.set_correction(None)
        trial.use(everywhere, fitted=False)
        swapped = trial.score(metric)
        if is_usable(given, name):
            trial.use(everywhere, fitted=True)
            adapt(trial.model, trial.inputs, compensate=compensate)
            adapted = trial.score(metric)
        results[name] = Screened(swapped, adapted)
    return results
