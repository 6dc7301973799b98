"""This module mirrors the structs of csrc/ and the signatures of its functions.

Loading a library compares the structs with its own.
"""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_double, c_float, c_int, c_int64, c_uint8, c_void_p
from typing import Any, NamedTuple

import torch

TABLE_SIDE = 256  # the most rows or columns
FACTOR_BYTES = 4  # of an int32. Each plane of a table's factors belongs to one of them
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3, torch.int64: 4}
MAX_PARTS = 1024  # kMaxParts of ranges.h
MAX_CHOICES = 4080
MAX_LIMBS = 8
MAX_SETTINGS = 64


def _struct(name: str, *runs: tuple[str, Any]) -> Any:
    """Returns a struct. Each run names some fields of one type."""
    fields = [(field, kind) for names, kind in runs for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


Device = _struct("Device", ("stream", c_void_p), ("index multiprocessors shared_bytes threads", c_int))
Image = _struct("Image", ("data", c_void_p), ("dtype channels_last batch channels height width", c_int))
Padding = _struct("Padding", ("left right top bottom mode", c_int))
Geometry = _struct(
    "Geometry",
    ("batch height width channels outputs kernel_h kernel_w", c_int),
    ("stride_h stride_w dilation_h dilation_w groups out_h out_w", c_int),
)
CodeFormat = _struct("CodeFormat", ("lowest highest scheme", c_int))
Grids = _struct("Grids", ("data", c_void_p), ("image_stride channel_stride", c_int))
Table = _struct(
    "Table", ("entries", c_void_p), ("dtype rows columns x_lowest w_lowest low high skip_zeros by_bits", c_int)
)
Columns = _struct(
    "Columns",
    ("levels noise", c_float * TABLE_SIDE),
    ("at_zero", c_int * TABLE_SIDE),
    ("levers", c_float * TABLE_SIDE),
    ("centre half", c_float),
    ("choices", c_uint8 * MAX_CHOICES),
)
Centres = _struct("Centres", ("x w", c_int))
Product = _struct(
    "Product",
    ("shape", Geometry),
    ("table", Table),
    ("widths", c_int * FACTOR_BYTES),
    ("centres", Centres),
    ("kernel per_kernel", c_int),
)
Operand = _struct(
    "Operand",
    ("batch channels height width", c_int),
    ("padding", Padding),
    ("codes", CodeFormat),
    ("grid_images grid_channels rows row_groups block block_groups", c_int),
    ("indices clipped grids scales stairs blocks", c_int64),
)
Layer = _struct("Layer", ("product", Product), ("x w", Operand), ("columns", c_int64))
Floats = _struct("Floats", ("data", c_void_p), ("dtype channels_last", c_int))
Entries = _struct("Entries", ("data", c_void_p), ("dtype", c_int))
Motion = _struct("Motion", ("bounds shrink seen", c_void_p), ("momentum", c_float), ("holds_zero", c_int))
Forward = _struct(
    "Forward",
    ("x weight out", Floats),
    ("entries", Entries),
    ("motion", Motion),
    ("residual planes bias check x_stretch w_stretch w_bounds shares saved workspace", c_void_p),
)
Backward = _struct(
    "Backward",
    ("grad x_values w_values", Floats),
    ("x_levels w_levels table_grad saved workspace", c_void_p),
    ("crops coarse", c_int),
)
OperandGradient = _struct("OperandGradient", ("grad values", Floats), ("stretch stretch_grad", c_void_p))
BoundPlan = _struct(
    "BoundPlan",
    ("device", Device),
    ("layer", Layer),
    ("forward start_backward finish_backward error_text", c_void_p),
    ("saved_bytes workspace_bytes weight_bytes plane_bytes", c_int64),
    ("dtype channels_last setting_count", c_int),
    ("settings", c_int * MAX_SETTINGS),
)

WideProduct = _struct(
    "WideProduct",
    ("shape", Geometry),
    ("x w active table x_blocks w_blocks out", c_void_p),
    ("dtype rows columns block", c_int),
)
SlicedProduct = _struct(
    "SlicedProduct",
    ("x active corners tap_offsets w table planes out", c_void_p),
    ("pixels groups outputs taps", c_int),
)
Region = _struct("Region", ("top left height width grad_top grad_left grad_height grad_width", c_int))
PairOperands = _struct("PairOperands", ("x w grad slopes coefficients out", c_void_p))

Limbs = _struct(
    "Limbs",
    ("addresses", c_int64 * MAX_LIMBS),
    ("shifts", c_int * MAX_LIMBS),
    ("count dtype", c_int),
    ("entry_unit", c_float),
)
BlockFactors = _struct(
    "BlockFactors", ("planes", c_void_p), ("widths", c_int * MAX_LIMBS), ("levels is_by_level", c_int)
)

Positions = _struct("Positions", ("data", c_void_p), ("batch_stride head_stride stride", c_int64), ("dtype", c_int))
Mask = _struct(
    "Mask",
    ("data", c_void_p),
    ("batch_stride head_stride query_stride key_stride", c_int64),
    ("is_boolean dtype", c_int),
    ("masked_below", c_float),
)
FactoredTable = _struct(
    "FactoredTable",
    ("planes bounds check", c_void_p),
    ("widths", c_int * FACTOR_BYTES),
    ("centres", Centres),
    ("x_codes w_codes", CodeFormat),
)
AttentionGradients = _struct("AttentionGradients", ("queries keys values is_kept scores probabilities", c_void_p))
Attention = _struct(
    "Attention",
    ("query key value", Positions),
    ("mask", Mask),
    ("scores mix", FactoredTable),
    ("gradients", AttentionGradients),
    ("out softmaxes workspace", c_void_p),
    ("out_dtype batch heads key_heads length keys width value_width diagonal", c_int),
    ("scale value_low value_high", c_float),
)

Norm = _struct(
    "Norm", ("images positions", c_int64), ("channels groups dtype channels_last packed activation measured", c_int)
)
Parameters = _struct(
    "Parameters", ("weight bias running_mean running_variance batches", c_void_p), ("momentum epsilon", c_double)
)
Tensors = _struct("Tensors", ("x residual grad passed coefficients out grad_residual", c_void_p))
Rows = _struct("Rows", ("count width", c_int64), ("dtype packed activation", c_int), ("epsilon", c_float))

Simulation = _struct(
    "Simulation", ("sources truths delays stimulus transitions idle", c_void_p), ("nodes changes inputs", c_int)
)
Goal = _struct(
    "Goal",
    ("inputs target weights bit_values row_shares row_levers column_shares normal_weights", c_void_p),
    ("rows columns free_columns free_levels", c_int),
    ("level_weight shared_weight residue_harm target_square error_floor activation_variance", c_float),
)
Pricing = _struct(
    "Pricing", ("changes", c_void_p), ("groups", c_int), ("per_output per_output_change off_centre", c_float)
)
Search = _struct(
    "Search",
    ("goal", Goal),
    ("pricing", Pricing),
    ("start best best_errors best_costs done stop", c_void_p),
    ("steps seed", c_int64),
    ("inputs adders outputs bins", c_int),
    ("bin_width budget temperature", c_float),
)


class Interface(NamedTuple):
    """One library's structs and functions. Each function takes a `Device` first, and structs by reference."""

    structs: Sequence[Any]
    commands: dict[str, Sequence[Any]]  # these return an error code
    questions: dict[str, Sequence[Any]]  # these return a number

    def layouts(self) -> Iterator[tuple[str, str, tuple[int, int, int]]]:
        """Yields each struct's and field's name, its line in fields.h, and the layout that C must give it."""
        kinds = {c_void_p: 1, c_float: 2, c_double: 2}
        for struct in self.structs:
            name = struct.__name__
            yield name, f"AMNN_STRUCT({name})", (0, ctypes.sizeof(struct), 0)
            for field, kind in struct._fields_:
                layout = getattr(struct, field).offset, ctypes.sizeof(kind), kinds.get(kind, 0)
                yield f"{name}.{field}", f"AMNN_FIELD({name}, {field})", layout


_AT = c_void_p
_LAYER_STRUCTS = (
    *(Device, Padding, Geometry, CodeFormat, Grids, Table, Columns, Centres, Product, Operand, Layer),
    *(Floats, Entries, Motion, Forward, Backward, OperandGradient, WideProduct),
)
_LAYER_COMMANDS: dict[str, Sequence[Any]] = {
    "forward": (Layer, Forward),
    "multiply_quantized": (Layer, Forward, _AT),
    "start_backward": (Layer, Backward),
    "finish_backward": (Layer, _AT, OperandGradient, OperandGradient, _AT),
    "track_range": (Floats, c_int64, Motion, _AT),
    "integer_sums": (Product, _AT, _AT, Entries, _AT, Floats, _AT),
    "table_gradient": (Geometry, _AT, _AT, Floats, Table, _AT, Grids, c_bool, _AT, _AT),
    "wide_sums": (WideProduct,),
}
_LAYER_QUESTIONS: dict[str, Sequence[Any]] = {
    "forward_bytes": (Layer, c_bool),
    "product_bytes": (Product,),
    "table_gradient_bytes": (Geometry, Table),
}

CPU = Interface(
    _LAYER_STRUCTS,
    {
        **_LAYER_COMMANDS,
        "find_codes": (_AT, c_int64, _AT, _AT, c_int, _AT),
        "pair_input_gradient": (Geometry, _AT, _AT, _AT, _AT, Grids, _AT),
        "pair_weight_gradient": (Geometry, _AT, _AT, _AT, _AT, _AT),
    },
    {**_LAYER_QUESTIONS, "can_factor": ()},
)
CUDA = Interface(
    (
        *(*_LAYER_STRUCTS, Region, PairOperands, Limbs, BlockFactors),
        *(Positions, Mask, FactoredTable, AttentionGradients, Attention),
    ),
    {
        **_LAYER_COMMANDS,
        "probe": (),
        "pair_input_gradient": (Geometry, Region, PairOperands, c_bool),
        "pair_weight_gradient": (Geometry, _AT, _AT, Floats, Table, _AT, _AT, _AT),
        "spread_factors": (_AT, c_int64, _AT, c_int, Floats),
        "weigh_by_factors": (_AT, c_int64, _AT, c_int, Floats, Floats),
        "sum_by_index": (_AT, _AT, c_int64, c_int, _AT),
        "knot_gradient": (_AT, _AT, c_int64, _AT, c_int, c_int, _AT),
        "wide_slab": (Geometry, _AT, _AT, _AT, c_int, c_int, c_int, _AT, _AT),
        "block_sums": (WideProduct, BlockFactors, _AT),
        "finish_limbs": (Layer, Forward, Limbs),
        "attention": (Attention,),
        "start_attention_backward": (Attention,),
        "finish_attention_backward": (Attention,),
    },
    {
        **_LAYER_QUESTIONS,
        "pair_weight_gradient_parts": (Geometry, Table),
        "wide_slab_bytes": (Geometry, c_int),
        "block_sums_bytes": (WideProduct, BlockFactors),
        "attention_bytes": (Attention,),
    },
)
NODE = Interface((BoundPlan,), {}, {})
NORMS = Interface(
    (Device, Image, Padding, Norm, Parameters, Tensors, Rows),
    {
        "probe": (),
        "channel_norm": (Norm, Parameters, Tensors, _AT),
        "channel_norm_backward": (Norm, Tensors, _AT, _AT),
        "rms_norm": (Rows, _AT, _AT, _AT, _AT),
        "rms_norm_backward": (Rows, _AT, _AT, _AT, _AT, _AT, _AT),
        "reflection_pad": (_AT, Padding, Image, c_bool),
    },
    {"channel_norm_bytes": (Norm,), "rms_norm_lines": (Rows,)},
)
SLICED = Interface(
    (Device, SlicedProduct), {"sliced_sums": (SlicedProduct,)}, {"tile_pixels": (), "planes_per_tap": ()}
)
GATES = Interface(
    (Device, Simulation, Goal, Pricing, Search),
    {"simulate": (Simulation,), "search": (Search,), "estimate": (Search,)},
    {},
)
