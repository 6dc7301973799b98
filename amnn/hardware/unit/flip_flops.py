"""This module finds a library's flip-flop, or a stand-in if the library has none."""

from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from amnn.hardware.cost.cells import Figure, FlipFlop, Input, Library, Output, default_library
from amnn.hardware.cost.timing import surroundings

STAND_IN_REMARK = "ASAP7's flip-flop, scaled as the two libraries' inverters are"


class _Sizes(NamedTuple):
    """The figures of a library's inverter, or their ratios between two libraries."""

    area: float
    time: float
    load: float
    energy: float


def _inverter_sizes(library: Library) -> _Sizes:
    if library.lacks:
        return _Sizes(library.inverter.area, 0.0, 0.0, 0.0)
    slew, load = surroundings(library)
    (output,) = library.inverter.outputs.values()
    delay = fmean(arc.delay(slew, load) for arc in output.arcs)
    return _Sizes(library.inverter.area, delay, load, load * library.volts**2)


def _scaled(figure: Figure, factor: float, ratios: _Sizes) -> Figure:
    return lambda slew, load: factor * figure(slew / (ratios.time or 1), load / (ratios.load or 1))


def _scaled_input(pin: Input, ratios: _Sizes) -> Input:
    rise, fall = (ratios.load * load for load in pin.loads)
    return Input((rise, fall), [_scaled(figure, ratios.energy, ratios) for figure in pin.energies])


@lru_cache(maxsize=8)
def flip_flop_for(library: Library) -> FlipFlop:
    """Returns the library's own flip-flop, or else the one that `STAND_IN_REMARK` describes."""
    if library.flip_flop is not None:
        return library.flip_flop
    model = default_library().flip_flop
    assert model is not None
    both = zip(_inverter_sizes(library), _inverter_sizes(default_library()), strict=True)
    ratios = _Sizes(*(theirs / ours for theirs, ours in both))
    arcs = [
        arc._replace(delay=_scaled(arc.delay, ratios.time, ratios), slew=_scaled(arc.slew, ratios.time, ratios))
        for arc in model.output.arcs
    ]
    energies = [_scaled(figure, ratios.energy, ratios) for figure in model.output.energies]
    rise, fall = (_scaled(setup, ratios.time, ratios) for setup in model.setups)
    return model._replace(
        area=ratios.area * model.area,
        clock=_scaled_input(model.clock, ratios),
        data=_scaled_input(model.data, ratios),
        output=Output(model.output.truth, arcs, energies),
        setups=(rise, fall),
    )
