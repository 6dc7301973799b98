"""This module checks that a layer's multiplier, adder, quantization, gradient and kernel go together."""

import numpy as np

from amnn.adders.adder import Adder
from amnn.adders.taps import check_adder
from amnn.functional.estimators import Gradient, estimator_of
from amnn.kernels.choice import check_kernel
from amnn.multipliers.base import BaseMultiplier
from amnn.quantization.config import QuantConfig, code_formats


def _check_numbers(multiplier: BaseMultiplier, quant: QuantConfig) -> None:
    assert multiplier.numbers is not None
    activation, weight = multiplier.numbers
    if np.nanmin(weight.values) >= 0:
        raise ValueError(f"the weights' format, {weight}, has no negative values; pass an (activation, weight) pair")
    if quant.block and not multiplier.has_table:
        raise ValueError(f"block scales are for formats of up to 8 bits, not for {activation} and {weight}")
    if quant.block and (not multiplier.is_fixed or activation.has_thresholds):
        raise ValueError("a table, its levels and their thresholds cannot be learned with block scales")


def check_options(
    multiplier: BaseMultiplier, quant: QuantConfig | None, gradient: Gradient, kernel: str, adder: Adder | None = None
) -> None:
    """Raises an error unless a layer can take these options together."""
    if not isinstance(multiplier, BaseMultiplier):
        raise TypeError(
            f"multiplier must be an amnn.Multiplier or amnn.TrainableMultiplier, not {type(multiplier).__name__}"
        )
    if quant is not None and not isinstance(quant, QuantConfig):
        raise TypeError(f"quant must be an amnn.QuantConfig, not {type(quant).__name__}")
    if not (isinstance(gradient, str) and gradient == "ste"):
        multiplier.require_plain("any gradient but 'ste'")
    estimator_of(gradient, multiplier.table_format.shape)
    check_kernel(kernel)
    settled = multiplier.settled(quant or QuantConfig())
    check_adder(adder, multiplier, settled.block)
    multiplier.check_even_rows()
    if code_formats(settled, multiplier.table_format)[1].scheme_name == "table":
        multiplier.require_plain("the table scheme")
        multiplier.check_columns()
    if multiplier.numbers is not None:
        _check_numbers(multiplier, settled)
    if settled.granularity == "kernel" and (adder is not None or not multiplier.is_plain):
        raise ValueError("granularity='kernel' splits each sum, so it needs a table of integer operands and no adder")
    if kernel not in ("auto", "reference") and (adder is not None or not multiplier.has_table):
        raise ValueError(f"the {kernel} kernel only adds up a table's entries exactly; use kernel='auto'")
