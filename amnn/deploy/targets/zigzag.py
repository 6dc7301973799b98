"""This target describes the network and its array to ZigZag, which adds the memories' energy and latency."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from amnn.deploy.targets.target import IntegerExport, Target
from amnn.deploy.targets.unit_sizes import UnitLayer, layers_by_unit, operands_of, unit_for, widths_for
from amnn.hardware.cost.mapped_multipliers import Liberty
from amnn.hardware.cost.models import estimator_for
from amnn.hardware.unit.widths import Widths, bits_for
from amnn.kernels.geometry import Geometry

ZIGZAG_VERSION = 1

_UNITS, _LANES = "D1", "D2"  # the array's two dimensions
_OPERAND_LINKS = {"O": "O", "W": "I2", "I": "I1"}


def _shared_memories(path: Path) -> dict[str, Any]:
    """Returns the memories of a ZigZag hardware file that serve its whole array."""
    try:
        hardware = yaml.safe_load(path.read_bytes())
        dimensions = set(hardware["operational_array"]["dimensions"])
        memories = hardware["memories"]
        shared = {name: memory for name, memory in memories.items() if set(memory["served_dimensions"]) == dimensions}
        held = {operand for memory in shared.values() for operand in memory["operands"]}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is no hardware file of ZigZag with memories and an array: {error!r}") from error
    missing = sorted(set(_OPERAND_LINKS.values()) - held)
    if missing:
        raise ValueError(f"in {path}, no memory that serves the whole array holds the operands {missing}")
    return {name: {**memory, "served_dimensions": [_UNITS, _LANES]} for name, memory in shared.items()}


def _register(operand: str, bits: int, served_dimensions: list[str]) -> dict[str, Any]:
    """Returns one of the unit's own registers. It costs nothing here, since the unit's figures include it."""
    directions = {"tl": "read", "fh": "write"} | ({"th": "read", "fl": "write"} if operand == "O" else {})
    widths = {"bandwidth_min": bits, "bandwidth_max": bits}
    ports = [
        {"name": f"{kind[0]}_port_{number}", "type": kind, **widths, "allocation": [f"{operand}, {direction}"]}
        for number, (direction, kind) in enumerate(directions.items(), 1)
    ]
    costs = {"r_cost": 0, "w_cost": 0, "area": 0, "latency": 1}
    return {"size": bits, **costs, "operands": [operand], "ports": ports, "served_dimensions": served_dimensions}


def _registers(users: Sequence[UnitLayer], sum_bits: int) -> dict[str, Any]:
    x_bits, w_bits = users[0].layer.table.bits
    return {
        "weight_register": _register("I2", w_bits, []),
        "activation_register": _register("I1", x_bits, [_UNITS]),
        "accumulator": _register("O", sum_bits, [_LANES]),
    }


def _workload_layer(number: int, user: UnitLayer, input_shape: Sequence[int], widths: Widths) -> dict[str, Any]:
    """Returns a layer as a plain convolution of one padded input."""
    layer = user.layer
    geometry = Geometry(*layer.geometry)
    outputs, channels, *kernel = layer.weight_codes.shape
    height, width = geometry.output_size(input_shape[2:], kernel)
    sizes = {"B": 1, "G": geometry.groups, "K": outputs // geometry.groups, "C": channels, "OY": height, "OX": width}
    sizes |= {"FY": kernel[0], "FX": kernel[1]}
    x_bits, w_bits = layer.table.bits
    out_bits = bits_for(min(user.requantization.low, 0), max(user.requantization.high, 0))
    return {
        "id": number,
        "name": f"layer_{user.number:03d}",
        "operator_type": "Conv",
        "equation": "O[b][g][k][oy][ox]+=W[g][k][c][fy][fx]*I[b][g][c][iy][ix]",
        "dimension_relations": [
            f"ix={geometry.stride_w}*ox+{geometry.dilation_w}*fx",
            f"iy={geometry.stride_h}*oy+{geometry.dilation_h}*fy",
        ],
        "loop_dims": list(sizes),
        "loop_sizes": list(sizes.values()),
        "operand_precision": {
            "I": x_bits,
            "W": w_bits,
            "O": widths.sum_bits,
            "O_final": min(out_bits, widths.sum_bits),
        },
        "operand_source": {"I": number, "W": number},
    }


def _write(path: Path, contents: Any) -> None:
    text = yaml.safe_dump(contents, sort_keys=False, default_flow_style=None)
    path.write_text(f"# amnn zigzag version {ZIGZAG_VERSION}\n{text}", encoding="utf-8")


class ZigZag(Target):
    """The inputs of ZigZag, in a folder targets/zigzag/unit_N for each multiplier. docs/system.md shows their use.

    Args:
        memories: a hardware file of ZigZag. Its memories that serve the whole array are kept, and the array and its
            registers are replaced by the unit's.
        liberty: the cell library, as for `cost`.
    """

    def __init__(self, memories: str | PathLike[str], liberty: Liberty = None) -> None:
        self._memories = _shared_memories(Path(memories))
        self._liberty = liberty

    def write(self, export: IntegerExport) -> None:
        if export.results is None:
            raise ValueError("the unit's energy is for real operands, so ZigZag's files need an example input")
        estimator = estimator_for(export.unit, self._liberty)
        for parts, users in layers_by_unit(export).items():
            unit = unit_for(users, export.unit)
            mapping = {
                "name": "default",
                "spatial_mapping": {_UNITS: [f"K, {unit.array_size}"], _LANES: [f"C, {unit.lanes}"]},
                "memory_operand_links": _OPERAND_LINKS,
            }
            multiplier = users[0].layer.table
            widths = widths_for(users)
            calls = [operands_of(user, export.results, widths) for user in users]
            figures = {
                "unit_energy_fj": estimator.figure("energy", multiplier, calls),
                "unit_area_um2": estimator.figure("area", multiplier, calls),
                "clock_ps": estimator.mapped(multiplier, calls).clock_period,
            }
            array = {
                "unit_energy": figures["unit_energy_fj"] / 1000,  # ZigZag counts picojoules
                "unit_area": figures["unit_area_um2"],
                "dimensions": [_UNITS, _LANES],
                "sizes": [unit.array_size, unit.lanes],
            }
            memories = _registers(users, widths.sum_bits) | self._memories
            workload = [
                _workload_layer(number, user, export.results[user.layer.inputs[0]].shape, widths)
                for number, user in enumerate(users)
            ]
            folder = export.folder / "targets" / "zigzag" / parts.name
            folder.mkdir(parents=True)
            _write(folder / "hardware.yaml", {"name": "amnn", "memories": memories, "operational_array": array})
            _write(folder / "workload.yaml", workload)
            _write(folder / "mapping.yaml", [mapping])
            _write(folder / "figures.yaml", figures)
