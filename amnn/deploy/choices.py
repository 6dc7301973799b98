"""This module reports what conversion and calibration have chosen for a layer, and what that asks of the hardware."""

from dataclasses import dataclass

from amnn.nn.approximate import ApproximateLayer
from amnn.quantization.config import code_formats


@dataclass(frozen=True)
class Choices:
    """How one layer is quantized."""

    ranges: str
    activation_scheme: str
    weight_scheme: str
    activation_range_kept: float  # the share of the calibrated range that is not clipped
    weight_range_kept: float  # the same for the weights, as a mean over the outputs
    equalized: bool  # each input channel has a gain of its own
    centred: bool  # each input channel has a shift of its own
    hardware_needs: tuple[str, ...]  # what the hardware must do for this, besides products, sums and requantization
    block: int | None = None  # the channels that share a scale

    def __str__(self) -> str:
        words = [f"blocks of {self.block}" if self.block else f"{self.ranges} ranges"]
        if self.weight_scheme == "table":
            words.append("table scheme")
        if self.equalized:
            words.append("equalized")
        if self.centred:
            words.append("centred")
        if self.activation_range_kept < 0.995:
            words.append(f"inputs clipped to {self.activation_range_kept:.0%}")
        if self.weight_range_kept < 0.995:
            words.append(f"weights clipped to {self.weight_range_kept:.0%}")
        return ", ".join(words)


def choices_of(layer: ApproximateLayer) -> Choices:
    """Returns the layer's present choices."""
    x_codes, w_codes = code_formats(layer.quant, layer.multiplier.table_format)
    equalizer = layer.equalizer
    equalized = equalizer is not None and bool((equalizer.gain != 1).any())
    centred = equalizer is not None and equalizer.shift is not None and bool(equalizer.shift.any())
    is_attention = layer.export_kind == "attention"
    needs = {
        "a maximum and a division for each row of inputs": layer.activation_range.per_row,
        "a maximum for each block of inputs, and a float32 total of the blocks' sums": bool(layer.quant.block),
        "a gain for each input channel, in the requantization before the layer": equalized,
        "a shift for each input channel, in the requantization before the layer": centred,
        "a scale for each key and each value, found at run time": is_attention,
        "a choice of column for each key and each value, at run time": is_attention and w_codes.scheme_name == "table",
    }
    return Choices(
        ranges=str(layer.quant.ranges),
        activation_scheme=x_codes.scheme_name,
        weight_scheme=w_codes.scheme_name,
        activation_range_kept=layer.activation_range.kept_share(),
        weight_range_kept=layer.weight_range.kept_share(),
        equalized=equalized,
        centred=centred,
        hardware_needs=tuple(need for need, applies in needs.items() if applies),
        block=layer.quant.block,
    )
