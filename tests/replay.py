"""Reproduces an export's layers from its files, with nothing but NumPy."""

import json

import numpy as np


def layers(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    return [
        (entry, dict(np.load(folder / entry["arrays"])), dict(np.load(folder / entry["table"])))
        for entry in manifest["layers"]
    ]


def replay(entry, arrays, stored):
    """Integer sums per kernel [N, O, C, H, W], and the layer's float output."""
    x, w = arrays["input_codes"].astype(np.int64), arrays["weight_codes"].astype(np.int64)
    x_lowest, w_lowest = (-(1 << (n - 1)) * s for n, s in zip(stored["bits"], stored["signed"], strict=True))
    (stride_h, stride_w), (dilation_h, dilation_w) = entry["stride"], entry["dilation"]
    span = dilation_h * (w.shape[2] - 1) + 1, dilation_w * (w.shape[3] - 1) + 1
    x = np.lib.stride_tricks.sliding_window_view(x, span, (2, 3))[
        :, :, ::stride_h, ::stride_w, ::dilation_h, ::dilation_w
    ]
    x = x.reshape(len(x), entry["groups"], -1, *x.shape[2:]).repeat(len(w) // entry["groups"], 1)
    w = w[None, :, :, None, None]
    active = x != entry["activation"]["zero_point"] if entry["skip_zeros"] else 1
    if "active" in arrays:
        active = active * arrays["active"].reshape(1, entry["groups"], *x.shape[2:]).repeat(
            w.shape[1] // entry["groups"], 1
        )
    products = stored["table"][x - x_lowest, w - w_lowest]
    sx, ox = entry["activation"]["scale"], entry["activation"]["offset"]
    sw, ow = (
        arrays[name].astype(np.float64)[:, :, None, None, None, None] for name in ("weight_scale", "weight_offset")
    )
    values = (sx * sw * products + sx * ow * x + sw * ox * w + ox * ow) * active
    return (products * active).sum((5, 6)), values.sum((2, 5, 6)) + arrays["bias"][:, None, None]


def check_sums(folder):
    """Returns how many layers were replayed."""
    for entry, arrays, stored in layers(folder):
        sums = replay(entry, arrays, stored)[0]
        sums = sums if entry["weight"]["granularity"] == "kernel" else sums.sum(2)
        assert np.array_equal(sums, arrays["sums"]), entry["name"]
        bits = entry["accumulator_bits"]
        w_lowest = -(1 << (stored["bits"][1] - 1)) if stored["signed"][1] else 0
        used_columns = stored["table"][:, np.unique(arrays["weight_codes"].astype(np.int64)) - w_lowest]
        lowest = -(2 ** (bits - 1)) if used_columns.min() < 0 else 0
        assert lowest <= sums.min() and sums.max() < lowest + 2**bits, entry["name"]
    return len(layers(folder))
