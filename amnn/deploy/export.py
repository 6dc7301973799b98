"""This module holds `amnn.export`, which writes the format that docs/files.md describes."""

import json
import re
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amnn.adders.adder import Adder
from amnn.adders.taps import chained_tap
from amnn.circuits.tap import Tap
from amnn.deploy.description import code_type, described, golden_vectors, without_input
from amnn.deploy.integer.model import IntegerModel
from amnn.deploy.integer.steps import Layer
from amnn.deploy.targets.bench import VerilogBench
from amnn.deploy.targets.target import IntegerExport, Target
from amnn.fusion.modules import FoldedNorm
from amnn.hardware.cost.mapped_multipliers import is_rom
from amnn.hardware.unit.array import Unit, checked_unit
from amnn.kernels.settings import code_range
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.files.described import proven_verilog
from amnn.multipliers.trainable import TrainableMultiplier
from amnn.native.internals import refresh_weights
from amnn.nn.approximate import Observed, approximate_layers
from amnn.nn.attention import AMProjection
from amnn.quantization.numbers.names import described_pair
from amnn.quantization.state import FixedDtypeModule
from amnn.running.batches import Feed, Forward, example_feed
from amnn.running.modes import evaluating, run_example
from amnn.storage.staging import staging

EXPORT_VERSION = 3

_OWN_FILE = re.compile(
    r"table_\d+\.(npz|v)|adder_\d+\.v|(layers|norms|steps)/\d+\.npz|model\.onnx|"
    r"bench/(\d+/)?\w+\.(hex|vh?|sh)|targets/(\w[\w.-]*/)*\w[\w.-]*"
)
_NORM_TENSORS = "weight", "bias", "running_mean", "running_var"


class _Writer:
    """Fills the manifest along with the folder."""

    def __init__(self, folder: Path, verilog: bool) -> None:
        self.folder = folder
        self._verilog = verilog
        self._tables = dict[tuple[Any, ...], dict[str, Any]]()
        self._adders = dict[Tap, int]()
        self.manifest: dict[str, Any] = {"format": "amnn-export", "version": EXPORT_VERSION, "tables": [], "layers": []}

    def table(self, multiplier: BaseMultiplier) -> dict[str, Any]:
        key = multiplier.circuit_identity()
        if key not in self._tables:
            name = f"table_{len(self._tables)}"
            widths = {"bits": multiplier.bits, "signed": tuple(multiplier.signed)}
            entry = {"file": f"{name}.npz", **widths, "output_bits": multiplier.output_bits, "name": multiplier.label}
            if not multiplier.is_plain:
                entry |= {"numbers": described_pair(multiplier.present_numbers()), "has_table": multiplier.has_table}
                entry |= {"fraction_bits": multiplier.fraction_bits, "addend_bits": multiplier.addend_bits}
            entry["is_rom"] = is_rom(multiplier)
            if isinstance(multiplier, TrainableMultiplier):
                multiplier.warn_if_unmoved()
            multiplier.save(self.folder / f"{name}.npz")
            if self._verilog:
                multiplier.save(self.folder / f"{name}.v")
                entry["verilog"] = f"{name}.v"
            self.manifest["tables"].append(self._tables.setdefault(key, entry))
        return self._tables[key]

    def adder(self, multiplier: BaseMultiplier, adder: Adder | None) -> int | None:
        """Returns the number of the adder that takes this multiplier's products, or None if amnn adds them."""
        tap = chained_tap(multiplier, adder)
        if tap is None or tap.adder is None:
            return None
        if tap not in self._adders:
            number = self._adders[tap] = len(self._adders)
            entry: dict[str, Any] = {"name": (adder or multiplier).label, "adder": adder and adder.description()}
            entry |= {"sum_bits": tap.sum_bits, "product_bits": tap.product_bits, "signed": tap.is_sum_signed}
            if self._verilog:
                entry["verilog"] = f"adder_{number}.v"
                header = "// A is the sum, and B the product or, for a whole unit, the activation above the weight.\n"
                text = proven_verilog(tap.adder, (tap.sum_bits, tap.product_bits), f"adder_{number}", header)
                (self.folder / entry["verilog"]).write_text(text, encoding="utf-8")
            self.add("adders", entry, {})
        return self._adders[tap]

    def add(self, section: str, entry: dict[str, Any], arrays: dict[str, Any]) -> None:
        entries = self.manifest.setdefault(section, [])
        if arrays:
            entry = {**entry, "arrays": f"{section}/{len(entries):03d}.npz"}
            (self.folder / section).mkdir(exist_ok=True)
            plain: Any = {name: x.cpu().numpy() if isinstance(x, Tensor) else x for name, x in arrays.items()}
            np.savez_compressed(self.folder / entry["arrays"], version=EXPORT_VERSION, **plain)
        entries.append(entry)

    def layer(
        self, name: str, multiplier: BaseMultiplier, adder: Adder | None, entry: dict[str, Any], arrays: dict[str, Any]
    ) -> None:
        parts = {"multiplier": multiplier.label, "table": self.table(multiplier)["file"]}
        self.add("layers", {"name": name, **parts, "adder": self.adder(multiplier, adder), **entry}, arrays)


def _write_layers(model: nn.Module, writer: _Writer, example: Feed | None) -> None:
    layers = approximate_layers(model)
    calls: dict[str, tuple[Observed, dict[str, np.ndarray]]] = {}

    def record(name: str, call: Observed) -> None:
        if name not in calls:
            calls[name] = without_input(call), golden_vectors(layers[name], call)

    if example is not None:
        run_example(model, example, record)
    for name, layer in layers.items():
        is_set = layer.activation_range.is_set()
        if name not in calls and example is not None and (layer.may_be_unused or not is_set):
            continue  # such as an auxiliary head, which only training runs
        if not is_set and layer.may_be_unused:
            continue
        if not is_set:
            raise layer.error("the activation range is unknown; call amnn.calibrate(model, batches) before exporting")
        if name not in calls:
            with evaluating(layer):
                refresh_weights(layer)
                parameters = layer.own_parameters()
            if parameters is None:
                raise layer.error("only a call shows its operands; pass export an example_input that reaches it")
            calls[name] = without_input(layer.describe(None, *parameters)), {}
        call, vectors = calls[name]
        entry, arrays = described(layer, call)
        writer.layer(name, layer.multiplier, layer.adder, entry, arrays | vectors)


def _is_batch_norm(module: nn.Module) -> bool:
    """Returns whether it is one of torch's BatchNorms, or a frozen one such as torchvision's."""
    has_tensors = all(hasattr(module, name) for name in (*_NORM_TENSORS, "eps"))
    return has_tensors and "BatchNorm" in " ".join(base.__name__ for base in type(module).__mro__)


def _write_norms(model: nn.Module, writer: _Writer) -> None:
    for name, norm in model.named_modules():
        if _is_batch_norm(norm):
            tensors = {key: getattr(norm, key) for key in _NORM_TENSORS}
            arrays = {key: tensor.float() for key, tensor in tensors.items() if tensor is not None}
            writer.add("norms", {"name": name, "eps": norm.eps}, arrays)


def _exported_tensors(model: nn.Module, manifest: dict[str, Any]) -> set[Tensor]:
    """Returns the parameters and buffers whose values are in the export, in any form."""
    exported_layers = {model.get_submodule(layer["name"]) for layer in manifest["layers"]}
    exported: set[Tensor] = set()
    for module in model.modules():
        tensors = dict(chain(module.named_parameters(), module.named_buffers()))
        if isinstance(module, FixedDtypeModule):
            exported.update(tensors.values())
        elif _is_batch_norm(module) or isinstance(module, FoldedNorm):
            exported.update(tensor for name, tensor in tensors.items() if name in _NORM_TENSORS)
        elif module in exported_layers:  # pruning and weight norms keep a weight's parts under names like these
            starts = "weight", "bias", "parametrizations."
            exported.update(tensor for name, tensor in tensors.items() if name.startswith(starts))
        elif all(isinstance(getattr(module, f"{letter}_proj", None), AMProjection) for letter in "qkv"):
            exported.update(tensor for name, tensor in module.named_parameters(recurse=False) if "proj" in name)
    return exported


def _warn_of_the_rest(model: nn.Module, manifest: dict[str, Any]) -> None:
    exported = _exported_tensors(model, manifest)
    state = model.state_dict(keep_vars=True)
    left_out = [
        name
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
        if name in state and tensor.is_floating_point() and tensor not in exported
    ]
    if left_out:
        more = f", and {len(left_out) - 6} more" if len(left_out) > 6 else ""
        warnings.warn(f"the export leaves out these parameters: {', '.join(left_out[:6])}{more}", stacklevel=3)


def _golden_vectors(layer: Layer, results: dict[int, Tensor] | None) -> dict[str, Any]:
    if results is None:
        return {}
    inputs = results[layer.inputs[0]]
    codes = inputs.cpu().numpy().astype(code_type(*code_range(layer.table.bits[0], layer.table.signed.activation)))
    return {"input_codes": codes, "sums": layer.sums(inputs)}


def _usual_targets(model: IntegerModel) -> list[Target]:
    if any(isinstance(step, Layer) and step.runs_netlist for step in model.steps):
        warnings.warn("the export gets no model.onnx, since ONNX has no form for a netlist or an adder", stacklevel=3)
        return [VerilogBench()]
    from amnn.deploy.targets.onnx_graph import OnnxGraph  # the extra may be missing

    return [OnnxGraph(), VerilogBench()]


def _write_integer(
    model: IntegerModel, writer: _Writer, example: Feed | None, targets: Sequence[Target], unit: Unit
) -> None:
    results = None if example is None else example(model.with_every_value())
    for step in model.steps:
        entry = {"name": step.name, "kind": step.kind, "inputs": step.inputs, **step.settings()}
        if isinstance(step, Layer):
            entry["layer"] = len(writer.manifest["layers"])
            arrays = step.description | step.arrays() | _golden_vectors(step, results)
            writer.layer(step.name, step.table, step.adder, step.entry, arrays)
            writer.add("steps", entry, {})
        else:
            writer.add("steps", entry, step.arrays())
    writer.manifest["input_shape"] = model.input_shape
    for target in targets:
        target.write(IntegerExport(model, writer.folder, writer.manifest, results, unit))


def exported_files(folder: Path) -> set[str]:
    """Returns the files of the export in this folder, besides its manifest."""
    path = folder / "manifest.json"
    if not path.exists():
        return set()
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        tables = {table[key] for table in manifest["tables"] for key in ("file", "verilog") if key in table}
        names = tables | {layer["arrays"] for layer in manifest["layers"]} | {*manifest.get("files", ())}
        return {name for name in names if _OWN_FILE.fullmatch(name)}
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is not from an amnn export and would be overwritten; choose another folder") from None


def export(
    model: nn.Module,
    folder: str | PathLike[str],
    example_input: Any = None,
    *,
    verilog: bool = False,
    forward: Forward | None = None,
    targets: Sequence[Target] | None = None,
    unit: Unit | None = None,
) -> Path:
    """Writes each distinct table, each layer's codes and scales, and a manifest, whose path is returned.

    With `example_input` (as for `report`, like `forward`) each layer also gets test vectors. An earlier export in
    `folder` is replaced once the new one is complete; other files stay. With `verilog`, each table is also written as
    a circuit that has been simulated on every pair of inputs.

    The result of `amnn.integerize` also gets model.onnx, memory files and, with an example, the Verilog of the `unit`
    with its test bench. `targets` names other forms to write in place of those.
    """
    folder = Path(folder)
    example = None if example_input is None else example_feed(model, example_input, forward)
    if isinstance(model, IntegerModel):
        verilog = verilog or find_spec("pyosys") is not None
        if not verilog:
            warnings.warn("the export gets no Verilog and no test bench without the extra 'hardware'", stacklevel=2)
        targets = _usual_targets(model) if targets is None else targets
        for target in targets:
            target.check(model)
    elif targets is not None or unit is not None:
        raise TypeError("targets and units take an integer network; pass the result of amnn.integerize(model, batches)")
    with staging(folder, exported_files(folder)) as staged, torch.no_grad():
        writer = _Writer(staged, verilog)
        if isinstance(model, IntegerModel):
            _write_integer(model, writer, example, targets or (), checked_unit(unit))
        else:
            _write_layers(model, writer, example)
            _write_norms(model, writer)
            _warn_of_the_rest(model, writer.manifest)
        writer.manifest["files"] = sorted(p.relative_to(staged).as_posix() for p in staged.rglob("*") if p.is_file())
        (staged / "manifest.json").write_text(json.dumps(writer.manifest, indent=2) + "\n", encoding="utf-8")
    return folder / "manifest.json"
