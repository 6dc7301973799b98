// The kernels of one layer, in order, for the CPU and the GPU alike. amnn/kernels/plans/plan.py makes the calls.
//
// The forward pass is one call. The backward pass is two, before and after torch's float convolution. All that the
// backward pass needs lies in one buffer, `saved`.
#pragma once
#include "kernels.h"

namespace amnn {
namespace {

Image image_of(const Floats& floats, const Operand& operand) {
  return {floats.data,      floats.dtype,   floats.channels_last, operand.batch,
          operand.channels, operand.height, operand.width};
}

Image output_of(const Floats& floats, const Geometry& shape) {
  return {floats.data, floats.dtype, floats.channels_last, shape.batch, shape.outputs, shape.out_h, shape.out_w};
}

Values values_of(const Floats& floats, const Operand& operand) {
  return {floats.data, int64_t(operand.batch) * operand.channels * operand.height * operand.width, floats.dtype};
}

Columns* columns_of(const Layer& layer, char* saved) {
  return layer.w.codes.scheme == kTable ? reinterpret_cast<Columns*>(saved + layer.columns) : nullptr;
}

Coded coded(const Operand& operand, char* saved, const Columns* columns = nullptr) {
  const Grids grids{reinterpret_cast<Grid*>(saved + operand.grids), operand.grid_images > 1 ? operand.grid_channels : 0,
                    operand.grid_channels > 1};
  uint8_t* bytes = reinterpret_cast<uint8_t*>(saved);
  const RowScales scales{operand.rows ? reinterpret_cast<float*>(saved + operand.scales) : nullptr, operand.row_groups};
  const Stairs stairs{operand.codes.scheme == kThresholds ? reinterpret_cast<float*>(saved + operand.stairs) : nullptr,
                      operand.codes.highest - operand.codes.lowest + 1};
  const Blocks blocks{operand.block ? reinterpret_cast<float*>(saved + operand.blocks) : nullptr, operand.block,
                      operand.block_groups, operand.channels / operand.block_groups};
  uint8_t *indices = bytes + operand.indices, *clipped = bytes + operand.clipped;
  return {indices, clipped, grids, operand.padding, operand.codes, columns, scales, stairs, blocks};
}

Table table_of(const Product& product, const Entries& entries) {
  Table table = product.table;
  table.entries = entries.data, table.dtype = entries.dtype;
  return table;
}

Epilogue epilogue_of(const Layer& layer, const Forward& call, const Grid* x_grid, const ColumnSums* column_sums) {
  return {output_of(call.out, layer.product.shape),
          call.residual,
          call.bias,
          call.check,
          x_grid,
          coded(layer.w, call.saved).grids,
          column_sums,
          coded(layer.x, call.saved).scales};
}

struct ForwardMemory {
  float* pairs;
  ColumnSums* column_sums = nullptr;

  ForwardMemory(Workspace& workspace, const Layer& layer) : pairs(workspace.take<float>(2 * kMaxParts)) {
    if (layer.w.codes.scheme == kTable)
      column_sums = workspace.take<ColumnSums>(int64_t(layer.w.batch) * layer.w.grid_channels);
  }
};

// What is left to do for an operand's gradient: nothing once its learned range has been seen to.
int finish_operand(const Device& device, const Operand& operand, const Coded& codes, const OperandGradient& own,
                   float* parts, Clipped& rest) {
  rest = {image_of(own.grad, operand), codes.clipped};
  if (!own.grad.data || !own.stretch_grad) return 0;
  const StretchGradient range{image_of(own.values, operand), own.stretch, operand.grid_images, parts, own.stretch_grad};
  AMNN_TRY(stretch_gradient(device, rest.grad, codes, range));
  rest.grad.data = nullptr;
  return 0;
}

// With an `input`, it fits the activation's grid too.
int quantize_weight(const Device& device, const Layer& layer, const Forward& call, const Coded& w,
                    const ForwardMemory& memory, const InputRange* input) {
  const Image weight = image_of(call.weight, layer.w);
  // Attention's values keep their fixed range, since a block of them would reach across positions.
  const bool has_blocks = w.blocks.scales && !call.w_bounds;
  const FitGrid fit{w.grids.data, w.format, call.w_stretch, layer.w.grid_channels, w.columns, w.stairs, has_blocks};
  if (weight.data && layer.w.grid_images > 1 && layer.w.grid_channels == 1 && !w.blocks.scales)
    return quantize_outputs(device, weight, fit, w, memory.column_sums, input);
  if (input) AMNN_TRY(fit_input(device, *input));
  if (weight.data) {
    const Values range = call.w_bounds ? Values{call.w_bounds, 2, kFloat32} : values_of(call.weight, layer.w);
    AMNN_TRY(fit_grids(device, range, int64_t(layer.w.grid_images) * layer.w.grid_channels, memory.pairs, fit));
    if (w.blocks.scales) AMNN_TRY(fit_blocks(device, weight, w, has_blocks));
    AMNN_TRY(quantize(device, weight, w));
  }
  return w.columns ? sum_columns(device, layer.product.shape, layer.product.per_kernel, w, memory.column_sums) : 0;
}

}  // namespace

AMNN_EXPORT int64_t forward_bytes(const Device& device, const Layer& layer, bool multiplies) {
  Workspace workspace{};
  ForwardMemory(workspace, layer);
  return workspace.bytes + (multiplies ? product_bytes(device, layer.product) : 0);
}

// The second half of `forward`. It scales the sums by `x_grid`, in place of the activation's own grid.
AMNN_EXPORT int multiply_quantized(const Device& device, const Layer& layer, const Forward& call, const Grid* x_grid) {
  Workspace workspace{call.workspace};
  const ForwardMemory memory(workspace, layer);
  const Coded x = coded(layer.x, call.saved), w = coded(layer.w, call.saved);
  const Epilogue epilogue = epilogue_of(layer, call, x_grid, memory.column_sums);
  return multiply(device, layer.product, x.indices, w.indices, table_of(layer.product, call.entries), call.planes,
                  epilogue, call.workspace + workspace.bytes);
}

// Without an output it stops once both operands are quantized. Without a weight, `saved` comes with that quantized.
AMNN_EXPORT int forward(const Device& device, const Layer& layer, const Forward& call) {
  Workspace workspace{call.workspace};
  const ForwardMemory memory(workspace, layer);
  Columns* columns = columns_of(layer, call.saved);
  const Coded x = coded(layer.x, call.saved), w = coded(layer.w, call.saved, columns);
  const Table table = table_of(layer.product, call.entries);

  const FitGrid fit_x{x.grids.data, x.format, call.x_stretch, 1, nullptr, x.stairs, x.blocks.scales != nullptr};
  const InputRange range{values_of(call.x, layer.x), memory.pairs, {call.motion, fit_x}};
  if (columns) {  // their fit needs the activation's grid
    AMNN_TRY(fit_input(device, range));
    AMNN_TRY(fit_columns(device, table, x.grids.data, call.shares, columns));
  }
  AMNN_TRY(quantize_weight(device, layer, call, w, memory, columns ? nullptr : &range));

  const Image input = image_of(call.x, layer.x);
  if (x.scales.data && !finds_row_scales(input, x))
    AMNN_TRY(find_row_scales(device, values_of(call.x, layer.x), layer.x.rows, memory.pairs, {x.scales.data}));
  if (x.blocks.scales) AMNN_TRY(fit_blocks(device, input, x, true));
  if (layer.x.batch) AMNN_TRY(quantize(device, input, x));
  return call.out.data ? multiply_quantized(device, layer, call, x.grids.data) : 0;
}

// The operands' values, for torch's convolution, and the table's gradient. Each is made if it has an address.
AMNN_EXPORT int start_backward(const Device& device, const Layer& layer, const Backward& call) {
  const Columns* columns = columns_of(layer, call.saved);
  const Coded x = coded(layer.x, call.saved), w = coded(layer.w, call.saved, columns);
  Image x_values = image_of(call.x_values, layer.x);
  if (!call.crops) x_values.height = layer.product.shape.height, x_values.width = layer.product.shape.width;
  const float* x_levels = call.x_levels ? call.x_levels : x.levels();
  const float* w_levels = call.w_levels ? call.w_levels : w.levels();
  AMNN_TRY(dequantize(device,
                      {x.indices, x.grids, call.crops ? x.padding : Padding{}, x_levels, x_values, x.scales, x.blocks},
                      {w.indices, w.grids, Padding{}, w_levels, image_of(call.w_values, layer.w), {}, w.blocks}));
  if (!call.table_grad) return 0;
  const Product& product = layer.product;
  AMNN_TRY(table_gradient(device, product.shape, x.indices, w.indices, call.grad, product.table, x.grids.data, w.grids,
                          call.coarse, call.workspace, call.table_grad));
  return columns ? centre_gradient(device, product.table, columns, call.table_grad) : 0;
}

// Zeroes the gradients of clipped values, and finds those of learned ranges. `parts` is for kMaxParts values.
AMNN_EXPORT int finish_backward(const Device& device, const Layer& layer, char* saved, const OperandGradient& x,
                                const OperandGradient& w, float* parts) {
  Clipped x_rest, w_rest;
  AMNN_TRY(finish_operand(device, layer.x, coded(layer.x, saved), x, parts, x_rest));
  AMNN_TRY(finish_operand(device, layer.w, coded(layer.w, saved, columns_of(layer, saved)), w, parts, w_rest));
  return zero_clipped(device, x_rest, w_rest);
}

// `pairs` is workspace for 2 * kMaxParts values.
AMNN_EXPORT int track_range(const Device& device, const Floats& x, int64_t count, const Motion& motion, float* pairs) {
  return move_range(device, {x.data, count, x.dtype}, pairs, {motion, FitGrid{}});
}

// The sums of entries, as the integers that `out` holds.
AMNN_EXPORT int integer_sums(const Device& device, const Product& product, const uint8_t* x, const uint8_t* w,
                             const Entries& entries, const void* planes, const Floats& out, char* workspace) {
  return multiply(device, product, x, w, table_of(product, entries), planes, {output_of(out, product.shape)},
                  workspace);
}

}  // namespace amnn
