"""amnn trains neural networks for approximate multipliers, and trains the multipliers themselves."""

from amnn import multipliers  # isort: skip - its documented names reach up to the adders, so it has to come first
from amnn import adders, functional, gradients, nn, quantization
from amnn.adders.adder import Adder
from amnn.conversion.convert import convert
from amnn.deploy.choices import Choices
from amnn.deploy.export import export
from amnn.deploy.integer.integerize import integerize
from amnn.deploy.integer.model import IntegerModel
from amnn.deploy.saving import load, save
from amnn.fusion.fuse import fuse
from amnn.hardware.unit.array import Unit
from amnn.methods.adapt import adapt
from amnn.methods.assign import Assignment, assign
from amnn.methods.calibration.calibrate import calibrate
from amnn.methods.design import Design, design
from amnn.methods.report import LayerReport, Report, report
from amnn.methods.retraining.param_groups import param_groups
from amnn.methods.retraining.retrain import retrain
from amnn.methods.screen import Screened, screen
from amnn.methods.trainables import freeze, penalty
from amnn.multipliers import Cost, LearnedCircuit, LearnedMultiplier, Metrics, Multiplier, TrainableMultiplier
from amnn.multipliers.wide import Mac
from amnn.nn import AMConv2d, AMLinear
from amnn.quantization.config import QuantConfig
from amnn.quantization.numbers.levels import Levels
from amnn.running.graphed import graphed
from amnn.running.modes import bypassed
from amnn.storage.migrations import register_moved_names

__all__ = [
    "AMConv2d",
    "AMLinear",
    "Adder",
    "Assignment",
    "Choices",
    "Cost",
    "Design",
    "IntegerModel",
    "LayerReport",
    "LearnedCircuit",
    "LearnedMultiplier",
    "Levels",
    "Mac",
    "Metrics",
    "Multiplier",
    "QuantConfig",
    "Report",
    "Screened",
    "TrainableMultiplier",
    "Unit",
    "adapt",
    "adders",
    "assign",
    "bypassed",
    "calibrate",
    "convert",
    "design",
    "export",
    "freeze",
    "functional",
    "fuse",
    "gradients",
    "graphed",
    "integerize",
    "load",
    "multipliers",
    "nn",
    "param_groups",
    "penalty",
    "quantization",
    "report",
    "retrain",
    "save",
    "screen",
]

register_moved_names()
