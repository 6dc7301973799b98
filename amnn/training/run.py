"""This module performs one run: float model, conversion, calibration, retraining, export, and a check of the export."""

import copy
import math
import time
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amnn.circuits import yosys
from amnn.deploy.export import export
from amnn.deploy.integer.integerize import integerize
from amnn.deploy.integer.model import IntegerModel
from amnn.deploy.replay import checking_export
from amnn.hardware.cost.mapped_multipliers import library_of
from amnn.hardware.cost.powers import read_powers
from amnn.hardware.search.budgets import Budget, Meter
from amnn.hardware.search.realizing import Effort, NoCircuit, estimator_of
from amnn.kernels.backends import backend_for
from amnn.methods.calibration.calibrate import calibrate, check_method
from amnn.methods.realize_tables import circuits_for, replace_tables, users_by_table
from amnn.methods.report import Report, report
from amnn.methods.unit_costs import UnitCosts
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.learned import LearnedMultiplier
from amnn.multipliers.multiplier import Multiplier
from amnn.nn.approximate import approximate_layers
from amnn.training import ranks, results, setup, signals
from amnn.training.config import Config, Hardware, build
from amnn.training.data.splits import Data, Split
from amnn.training.folders import folder
from amnn.training.folders.checkpoints import load_weights
from amnn.training.loop import Trainer, distinct_multipliers, mean_divergence, mean_loss, phases
from amnn.training.losses import Teacher, classification_loss, resolve_execution
from amnn.training.monitor import Monitor


def _optimizers(model: nn.Module, config: Config, phase: str) -> list[Optimizer]:
    if phase == "pretrain":
        return setup.optimizers(model, "pretrain.optimizer", config.pretrain.optimizer)
    return setup.optimizers(model, "optimizer", config.optimizer, config.retrain.table_lr, config.retrain.range_lr)


def _baseline(hardware: Hardware) -> Any:
    return None if hardware.baseline is None else build("hardware.baseline", hardware.baseline)


def _integerized(model: nn.Module, config: Config, batches: Iterable[Tensor]) -> IntegerModel:
    hardware = config.hardware
    return integerize(
        model, batches, activation_bits=hardware.activation_bits, accumulator_bits=hardware.accumulator_bits
    )


def _rehearse(model: nn.Module, config: Config, data: Data) -> None:
    """Meets the configuration's mistakes now, not after the training."""
    if config.batch_size % ranks.count():
        raise ValueError(f"batch_size={config.batch_size} must be divisible by the {ranks.count()} processes")
    budget = config.realize.budget()
    if config.hardware.verilog or config.hardware.cost or budget:
        yosys.require()
    if budget is not None:
        estimator_of(budget, config.hardware.built_unit(), config.hardware.liberty)
    if config.hardware.power:
        read_powers(Path(config.hardware.power))
    library_of(config.hardware.liberty)
    _baseline(config.hardware)
    _optimizers(model, config, "pretrain")
    trial = setup.approximate(copy.deepcopy(model), config)
    for name, layer in approximate_layers(trial).items():
        if budget is not None and not setup.is_overridden(name, config):
            layer.multiplier.require_plain("realize")
    try:
        check_method(config.calibration.method, config.calibration.percentile)
        calibrate(trial, setup.calibration_inputs(config, data, 1), method="minmax")
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the model cannot run on this data: {error}") from error
    _optimizers(trial, config, "retrain")
    if config.hardware.integer:
        import_module("amnn.deploy.targets.onnx_graph")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the trainable table")  # it has had no time to move
            _integerized(trial, config, [data.example()])


def _products(model: nn.Module, config: Config, data: Data, monitor: Monitor) -> Report:
    """Returns the counts for one input. Its costs are means over a batch, since energy differs from input to input."""
    hardware = config.hardware
    unit = hardware.built_unit()
    products = report(model, data.example(), unit=unit)
    if hardware.cost or hardware.liberty or hardware.power:
        options = {"liberty": hardware.liberty, "power": hardware.power, "baseline": _baseline(hardware)}
        try:
            costed = report(
                model, next(setup.calibration_inputs(config, data, 1)), costs=options, unit=unit, pairs=True
            )
        except (ValueError, ImportError) as error:
            monitor.say(f"warning: no cost is reported: {error}")
            return products
        for name in products.layers.keys() & costed.layers.keys():
            products.layers[name].cost = costed.layers[name].cost
    return products


class _Run:
    def __init__(self, trainer: Trainer, model: nn.Module, first_phase: str) -> None:
        self.trainer = trainer
        self.first_phase = first_phase
        self.model = model
        self.config = trainer.config
        self.data = trainer.data
        self.teacher: Teacher | None = None
        self.float_model = model  # until `train` has made a copy

    def divergence(self, split: Split) -> float:
        """Returns the model's divergence from the float model."""
        return mean_divergence(self.model, self.float_model, self.data, split, self.config.eval_batch_size)

    def test(self, stage: str, model: nn.Module) -> None:
        score = self.trainer.scores[stage] = self.trainer.accuracy(model, self.data.test)
        self.trainer.monitor.scalar(f"test_accuracy/{stage}", score, 0)
        self.trainer.monitor.say(f"{results.TITLES[stage]}: {score:.2f}% on the test set")

    def fit(self, phase: str, epochs: int) -> None:
        config = self.config
        model = self.model
        called = (
            ranks.parallel(model) if resolve_execution(config.execution, self.data.mean.device) == "eager" else model
        )
        loss = classification_loss(
            called, self.data.normalized, config.bf16, setup.penalties(model, config), self.teacher
        )
        schedule = "cosine" if phase == "pretrain" else config.retrain.schedule
        plain_loss = classification_loss(model, self.data.normalized, config.bf16, (), self.teacher)
        self.trainer.fit(phase, model, loss, plain_loss, _optimizers(model, config, phase), epochs, schedule)

    def _search(self, names: list[str], starts: list[BaseMultiplier], budget: Budget, files: list[Path]) -> None:
        config = self.config
        self.trainer.monitor.say(f"searching for {len(files)} circuit(s) within {budget}")
        estimator = estimator_of(budget, config.hardware.built_unit(), config.hardware.liberty)
        effort = Effort(config.realize.effort, config.seed, config.realize.time_limit or math.inf)
        example = next(setup.calibration_inputs(config, self.data, 1))
        wide_layers = {}
        if budget.is_for_unit:
            wide_layers = setup.survey_of(self.float_model, config, self.data, UnitCosts(budget.goal, estimator)).layers
        try:
            circuits = circuits_for(self.model, names, example, starts, Meter(budget, estimator), effort, wide_layers)
        except NoCircuit as error:
            if error.closest is None:
                raise
            closest = files[0].with_name("closest.v")
            error.closest.save(closest)
            raise NoCircuit(f"{error}. That circuit is {closest}") from error
        for circuit, file in zip(circuits, files, strict=True):
            circuit.save(file)

    def realize(self, budget: Budget, ahead: list[str], epochs: int) -> int:
        """Learns the tables and searches for their circuits, in turns. Returns how many of the epochs are left."""
        config = self.config
        names = [name for name in approximate_layers(self.model) if not setup.is_overridden(name, config)]
        learns = config.retrain.learn != "weights" and config.retrain.circuit_share > 0
        if learns:
            rounds = max(1, min(config.realize.rounds, epochs - 1))
            epochs_per_round = min(epochs, max(1, round(config.retrain.circuit_share * epochs / rounds)))
        else:
            rounds = 1
            epochs_per_round = 0
        circuits_folder = Path(config.output_dir) / "circuits"
        circuits = [
            setup.configured_multiplier(users[0], config) if isinstance(table, LearnedMultiplier) else table
            for table, users in users_by_table(self.model, names).items()
        ]
        for turn in range(1, rounds + 1):
            files = [circuits_folder / f"circuit_{number}_round_{turn}.npz" for number in range(len(circuits))]
            phase = f"table{turn}"
            if phase in ahead:
                if turn > 1:
                    replace_tables(self.model, names, [setup.learnable(circuit, config) for circuit in circuits])
                if learns:
                    self.fit(phase, epochs_per_round)
                with ranks.failing_together():
                    if ranks.own() == 0:
                        self._search(names, circuits, budget, files)
            circuits = [Multiplier.load(file) for file in files]
            replace_tables(self.model, names, circuits)
        return max(epochs - rounds * epochs_per_round, 0)

    def hand_over(self, folder: Path) -> dict[str, int]:
        """Exports and tests the integer network. Returns the accumulator width that each layer needed."""
        integer = _integerized(self.model, self.config, setup.calibration_inputs(self.config, self.data, 2))
        with ranks.failing_together():
            if ranks.own() == 0:
                export(integer, folder, self.data.example(), unit=self.config.hardware.built_unit())
        self.test("integer", integer)
        self.trainer.monitor.say(f"its sums needed {max(integer.narrowest_accumulators.values())} bits; see {folder}")
        return integer.narrowest_accumulators

    def train_in_float(self) -> None:
        """Writes float.pt, unless a checkpoint has that behind it."""
        if self.first_phase == "pretrain":
            if self.config.pretrain.always or not setup.comes_with_weights(self.config):
                self.fit("pretrain", self.config.pretrain.epochs)
            self.test("float", self.model)
            self.trainer.save("float.pt", self.model)

    def train(self) -> dict[str, tuple[Tensor, bool]]:
        """Skips what a checkpoint has behind it. Returns each table's start, and whether it was learned."""
        config = self.config
        model = self.model
        fresh = self.first_phase == "pretrain"
        ahead = phases(config)[phases(config).index(self.first_phase) :]
        self.train_in_float()
        self.float_model = copy.deepcopy(model).eval()
        load_weights(self.float_model, Path(config.output_dir) / "float.pt")
        if config.retrain.distillation:
            self.teacher = Teacher(self.float_model, config.retrain.distillation)
        multipliers = distinct_multipliers(setup.approximate(model, config))
        starts = {name: (m.table if m.has_table else torch.empty(0), not m.is_fixed) for name, m in multipliers.items()}
        if fresh:
            twin = setup.with_exact_multipliers(model)
            setup.calibrate_on(twin, config, self.data, config.calibration.batches)
            self.test("exact", twin)
            del twin
            setup.calibrate_on(model, config, self.data, config.calibration.batches)
            self.trainer.monitor.tables(multipliers, 0)
            self.test("swapped", model)
        epochs = config.retrain.epochs
        if any(map(setup.is_circuit, multipliers.values())):
            learning = min(epochs, max(1, round(config.retrain.circuit_share * epochs)))
            if "circuit" in ahead:
                self.fit("circuit", learning)
            setup.freeze_circuits(model)
            epochs -= learning
        budget = config.realize.budget()
        if budget is not None:
            epochs = self.realize(budget, ahead, epochs)
        self.fit("retrain", epochs)
        self.test("trained", model)
        self.trainer.save("best.pt", model)
        return starts


def _begin(config: Config, held: ExitStack) -> _Run:
    """Checks the configuration and claims the folder. `held` keeps all that lasts as long as the run."""
    device = setup.choose_device(config.device)
    held.enter_context(ranks.joined(device))
    config.output_dir = ranks.gathered(config.output_dir)[0]
    out = Path(config.output_dir)
    execution = resolve_execution(config.execution, device)
    setup.check_bf16(config, device)
    folder.use_kept_inputs(config, always=config.resume)
    resumed = folder.checkpoint_to_resume(config)
    torch.manual_seed(config.seed)
    with ranks.failing_together():  # one rank downloads
        first = build("data", config.data, device=device) if ranks.own() == 0 else None
    data: Data = first or build("data", config.data, device=device)
    model = setup.float_model(config, data)
    inputs = folder.fingerprints(config, data, model)
    if resumed is not None:
        folder.check_same_run(config, resumed, inputs)
    _rehearse(model, config, data)
    with ranks.failing_together():
        if ranks.own() == 0:
            held.enter_context(folder.locked(out))
            folder.claim(config)
    folder.use_kept_inputs(config, always=True)
    if ranks.own() == 0:
        folder.save_config(config)
    torch.manual_seed(config.seed + ranks.own())

    monitor = held.enter_context(closing(Monitor(out if ranks.own() == 0 else None)))
    held.enter_context(signals.handled())
    backend = backend_for(device).name
    monitor.say(f"device {device}, backend {backend}, execution {execution}, {ranks.count()} process(es)")
    monitor.say(f"{len(data.train)} training, {len(data.validation)} validation and {len(data.test)} test inputs")
    return _Run(Trainer(config, data, monitor, resumed, inputs), model, resumed["phase"] if resumed else "pretrain")


def _finish(state: _Run, started: float) -> dict[str, Any]:
    config = state.config
    data = state.data
    model = state.model
    monitor = state.trainer.monitor
    out = Path(config.output_dir)
    starts = state.train()

    products = Report()
    with ranks.failing_together():
        if ranks.own() == 0:
            export(model, out / "luts", data.example(), verilog=config.hardware.verilog)
            products = _products(model, config, data, monitor)
    with checking_export(model, out / "luts"):
        state.test("exported", model)
    narrowest = state.hand_over(out / "integer") if config.hardware.integer else None
    metrics = {
        "seed": config.seed,
        "accuracy": state.trainer.scores,
        "validation": {
            "accuracy": state.trainer.accuracy(model, data.validation),
            "loss": mean_loss(model, data, data.validation, config.eval_batch_size),
        },
        "divergence": {"validation": state.divergence(data.validation), "test": state.divergence(data.test)},
        "tables": results.describe_tables(model, starts, products, out / "luts" / "manifest.json"),
        "approximate_share": products.approximate_share,
        "relative_cost": products.relative_cost,
        "baseline_cost": products.baseline_cost,
        "energy_fj": products.energy_fj,
        "stored_bits": products.stored_bits,
        "moved_bits": products.moved_bits,
        "has_rom": products.has_rom,
        "overflows": products.overflows,
        "narrowest_accumulators": narrowest,
        "backend": backend_for(data.mean.device).name,
        "seconds": time.monotonic() - started,
    }
    if ranks.own() == 0:
        results.write_metrics(out, metrics)
    monitor.say(f"\nFor one input:\n{products}\n{results.summary(metrics, out)}")
    return metrics


def run(config: Config) -> dict[str, Any]:
    """Performs the run, and returns what it writes to metrics.json."""
    started = time.monotonic()
    with ExitStack() as held:
        return _finish(_begin(config, held), started)


def run_in_float(config: Config) -> None:
    """Performs the run only as far as its float.pt."""
    with ExitStack() as held:
        _begin(config, held).train_in_float()
