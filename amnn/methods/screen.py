"""This module holds `amnn.screen`, which scores one trained model with many multipliers."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn
from tqdm import tqdm

from amnn.circuits import yosys
from amnn.conversion.convert import convert
from amnn.hardware.cost.models import estimator_for
from amnn.hardware.unit.estimate import Estimator
from amnn.methods.adapt import adapt_layers, retrained_layers
from amnn.methods.calibration.calibrate import Calibration, apply_setting
from amnn.methods.calibration.range_search import Setting
from amnn.methods.report import LayerReport
from amnn.methods.unit_costs import UnitCosts, working_layers
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact, exact_like
from amnn.nn.approximate import ApproximateLayer, approximate_layers
from amnn.running.batches import Forward, each_feed
from amnn.running.modes import bypassed, evaluating
from amnn.storage.files import fingerprint

Metric = Callable[[nn.Module], float]


@dataclass(frozen=True)
class Screened:
    """One multiplier's scores, beside those that show its share of any loss."""

    swapped: float
    adapted: float | None  # None for a table with nothing that weights could use
    exact_swapped: float  # of the exact multiplier of the same operands, with exact sums
    exact_adapted: float | None
    float_score: float
    unit_energy_fj: float | None = None  # for one product, on the adapted model's operands; only with `costs`
    unit_area_um2: float | None = None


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
        self.model = copy.deepcopy(model)
        if not any(isinstance(module, ApproximateLayer) for module in self.model.modules()):
            convert(self.model, exact())
        self.layers = approximate_layers(self.model)
        patterns = [keep] if isinstance(keep, str) else list(keep)
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in self.layers):
                raise ValueError(f"the keep pattern {pattern!r} matches no approximate layer")
        self.open = [name for name in self.layers if not any(fnmatchcase(name, pattern) for pattern in patterns)]
        if not self.open:
            raise ValueError("the keep patterns leave no layer to try a multiplier in")

        self.inputs = list(each_feed(self.model, batches, forward))
        self._quants = {
            name: replace(layer.asked_quant, ranges=layer.quant.ranges) for name, layer in self.layers.items()
        }
        self._adders = {name: layer.adder for name, layer in self.layers.items()}
        self.has_exact_sums = False  # whether `use` takes the layers' adders away
        self._is_measured = method == "auto"
        self._settings: dict[tuple[Any, ...], Setting | None] = {}
        self._calibration = Calibration(self.model, self.inputs, method, percentile, forward, for_any_options=True)
        for name, layer in self.layers.items():
            if name not in self.open:
                apply_setting(layer, self._calibration.setting_for(name, layer))

    def use(self, multipliers: Mapping[str, BaseMultiplier], fitted: bool, rule: str | None = None) -> None:
        """Gives layers these multipliers. If `fitted`, their weights choose columns wherever that can help.

        A `rule` is a calibration method that takes the place of the measured choices.
        """
        tables = {multiplier: fingerprint(multiplier.identity()) for multiplier in set(multipliers.values())}
        gains = {multiplier: multiplier.gains_from_table_scheme() for multiplier in tables}
        for name, multiplier in multipliers.items():
            layer = self.layers[name]
            quant = self._quants[name].fitted() if fitted and gains[multiplier] else self._quants[name].uniform()
            adder = None if self.has_exact_sums else self._adders[name]
            layer.configure(
                multiplier, quant, layer.gradient, layer.kernel, layer.activation_range.bounds.device, adder
            )
            layer.set_correction(None)
            key = name, tables[multiplier], adder, layer.quant, None if layer.activation_range.per_row else rule
            if key not in self._settings:
                self._settings[key] = self._calibration.setting_for(name, layer, rule)
            apply_setting(layer, self._settings[key])

    def forget_corrections(self) -> None:
        """Removes what adapting to earlier multipliers has left in any layer."""
        for layer in self.layers.values():
            layer.set_correction(None)

    def open_layers(self) -> dict[str, LayerReport]:
        """Returns the reports of the open layers, with their operands in the first batch."""
        return working_layers(self.model, self.inputs[0], self.open)

    def _adapt(self, compensate: bool) -> float:
        """Adapts every layer that has not been retrained for its multiplier, and returns the distance from float."""
        retrained = retrained_layers(self.model)
        names = [name for name in self.layers if name not in retrained]
        return adapt_layers(self.model, names, self.inputs, compensate)

    def use_adapted(self, multipliers: Mapping[str, BaseMultiplier], compensate: bool = False) -> None:
        """Gives layers these multipliers, and brings the model as close to float as forward passes can.

        A table's errors can be alike in neighbouring pixels, and then harm later layers more than one layer's error
        shows. So ranges that are clipped by percentile compete with the measured ones, by the whole model's outputs.
        """
        self.use(multipliers, fitted=True)
        measured_distance = self._adapt(compensate)
        has_one_range = any(not self.layers[name].activation_range.per_row for name in multipliers)
        are_exact = all(multiplier.is_exact() for multiplier in set(multipliers.values()))
        if not self._is_measured or not has_one_range or are_exact:
            return
        corrections = {name: layer.correction for name, layer in self.layers.items()}
        self.use(multipliers, fitted=True, rule="percentile")
        if self._adapt(compensate) >= measured_distance:
            self.use(multipliers, fitted=True)
            for name, layer in self.layers.items():
                layer.set_correction(corrections[name])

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


class _Tried(NamedTuple):
    swapped: float
    adapted: float | None
    figures: dict[str, float]


def _figures(trial: Trial, estimator: Estimator, name: str) -> dict[str, float]:
    """Returns the costs of the trial's present multiplier, by their names in `Screened`."""
    layers = trial.open_layers().values()
    try:
        figures = {"unit_area_um2": UnitCosts("area", estimator).mean(layers)}
        if not estimator.library.lacks:
            figures["unit_energy_fj"] = UnitCosts("energy", estimator).mean(layers)
    except ValueError as error:
        warnings.warn(f"{name} has no cost: {error}", stacklevel=4)
        return {}
    return figures


def screen(
    model: nn.Module,
    multipliers: Mapping[str, BaseMultiplier],
    batches: Iterable[Any],
    metric: Metric,
    *,
    keep: str | Iterable[str] = (),
    method: str = "auto",
    percentile: float = 99.9,
    forward: Forward | None = None,
    compensate: bool = False,
    costs: bool | Mapping[str, Any] = False,
) -> dict[str, Screened]:
    """Scores a trained model with each multiplier, as swapped in and as adapted, without a gradient step.

    To adapt, weights take the `table` scheme and `adapt` corrects the rest. Each result also holds the scores of the
    float model and of the exact multiplier of the same widths.

    Args:
        model: it does not change. Convert it first to choose the layers and their options.
        batches: for calibration and adaptation, as `calibrate` takes them. Keep them apart from the metric's data.
        metric: gets a model in eval mode and returns its score.
        keep: patterns for layers that keep the multiplier they have.
        method: as for `calibrate`, like `percentile` and `forward`.
        compensate: as for `adapt`.
        costs: also estimate the unit's energy and area, as means over the products of the layers that are not kept. A
            dictionary holds the options `unit` and `liberty` of `amnn.multipliers.cost`.
    """
    estimator = None if costs is False else estimator_for(**({} if costs is True else costs))
    if estimator is not None:
        yosys.require()
    trial = Trial(model, batches, keep, method, percentile, forward)
    with bypassed(trial.model):
        float_score = trial.score(metric)
    known: dict[tuple[Any, ...], _Tried] = {}

    has_adders = any(layer.adder is not None for layer in trial.layers.values())

    def tried(multiplier: BaseMultiplier, name: str, is_costed: bool, has_exact_sums: bool = False) -> _Tried:
        trial.has_exact_sums = has_exact_sums
        identity = multiplier.circuit_identity() if is_costed else multiplier.identity()
        key = identity, multiplier.needs_table_scheme, has_exact_sums
        if key not in known:
            everywhere = dict.fromkeys(trial.open, copy.deepcopy(multiplier))
            trial.forget_corrections()
            trial.use(everywhere, fitted=False)
            swapped = trial.score(metric)
            adapted = None
            if is_usable(multiplier, name):
                trial.use_adapted(everywhere, compensate)
                adapted = trial.score(metric)
            figures = _figures(trial, estimator, name) if estimator and is_costed else {}
            known[key] = _Tried(swapped, adapted, figures)
        return known[key]

    results = {}
    for name, multiplier in tqdm(multipliers.items(), desc="screening", leave=False, disable=None):
        plain = tried(exact_like(multiplier), "exact", is_costed=False, has_exact_sums=has_adders)
        swapped, adapted, figures = tried(multiplier, name, is_costed=estimator is not None)
        results[name] = Screened(swapped, adapted, plain.swapped, plain.adapted, float_score, **figures)
    return results
