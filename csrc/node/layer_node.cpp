// A layer's usual call as a node of torch's autograd, so that its backward pass runs without Python.
//
// This is the only file that includes torch's headers. It allocates tensors and makes the calls of passes.h, as
// amnn/kernels/plans/native_plan.py does for any call, and so it gives the same bits. Only the gradients of a linear
// layer's float32 operands under autocast are more precise, since they are not rounded to half precision first.
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mm.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <bitset>

#include "../ranges.h"
#include "bound_plan.h"

#include "../binding.h"

namespace amnn {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Optional = std::optional<Tensor>;
using Shape = std::array<int64_t, 4>;

// The tensors that get a gradient, in the order in which the node takes them.
enum Trained { kX, kWeight, kBias, kXStretch, kWStretch, kTrainedCount };
using Flags = std::bitset<kTrainedCount>;  // one for each of those

constexpr at::ScalarType kFloatTypes[] = {at::kFloat, at::kHalf, at::kBFloat16};  // in the order of `Dtype`

const BoundPlan& plan_in(const Tensor& bytes) { return *static_cast<const BoundPlan*>(bytes.const_data_ptr()); }

Shape shape_of(const Operand& operand) { return {operand.batch, operand.channels, operand.height, operand.width}; }

// Returns the `Dtype` of a tensor of floats that the device's kernels read, or -1.
int dtype_of(const Tensor& tensor) {
  for (int dtype = kFloat32; dtype <= (tensor.is_cpu() ? kFloat32 : kBfloat16); ++dtype)
    if (tensor.scalar_type() == kFloatTypes[dtype]) return dtype;
  return -1;
}

bool is_nhwc(const Tensor& tensor) { return tensor.is_contiguous(at::MemoryFormat::ChannelsLast); }
bool is_dense(const Tensor& tensor) { return is_nhwc(tensor) || tensor.is_contiguous(); }

Floats floats_of(const Tensor& tensor) {
  return tensor.defined() ? Floats{tensor.data_ptr(), dtype_of(tensor), is_nhwc(tensor)} : Floats{};
}

template <typename T = float>
T* address(const Optional& tensor) {
  return tensor && tensor->defined() ? static_cast<T*>(tensor->data_ptr()) : nullptr;
}

Tensor new_bytes(int64_t count, at::Device device) { return at::empty({count}, at::device(device).dtype(at::kByte)); }

// Returns a tensor with the type and the layout of the output.
Tensor new_image(const BoundPlan& plan, const Shape& shape, at::Device device) {
  const auto [images, channels, height, width] = shape;
  const Shape nhwc{channels * height * width, 1, width * channels, channels};
  const Shape nchw{channels * height * width, height * width, width, 1};
  return at::empty_strided(shape, plan.channels_last ? nhwc : nchw, at::device(device).dtype(kFloatTypes[plan.dtype]));
}

template <typename... Arguments>
void run(const BoundPlan& plan, void* function, at::Device place, Arguments... arguments) {
  const c10::DeviceGuard guard(place);
  Device device = plan.device;
  if (place.is_cpu())
    device.threads = at::get_num_threads();
  else
    device.stream =
        static_cast<CUstream_st*>(c10::impl::VirtualGuardImpl(place.type()).getStream(place).native_handle());
  // The functions take structs by reference, which is passed as an address is.
  const int error = reinterpret_cast<int (*)(const Device*, const Layer*, Arguments...)>(function)(&device, &plan.layer,
                                                                                                   arguments...);
  TORCH_CHECK(!error, "amnn's CUDA call failed: ", reinterpret_cast<const char* (*)(int)>(plan.error_text)(error));
}

// Completes the call with its own memory, and returns the output.
Tensor run_forward(const BoundPlan& plan, Forward call, const Tensor& saved) {
  const Geometry& shape = plan.layer.product.shape;
  const Tensor workspace = new_bytes(plan.workspace_bytes, saved.device());
  const Tensor out = new_image(plan, {shape.batch, shape.outputs, shape.out_h, shape.out_w}, saved.device());
  call.out = floats_of(out);
  call.saved = address<char>(saved);
  call.workspace = address<char>(workspace);
  run(plan, plan.forward, saved.device(), &call);
  return out;
}

// Returns the gradients of an exact product of the quantized operands, as amnn/functional/float_gradients.py does.
variable_list float_gradients(const BoundPlan& plan, const Tensor& saved, const Tensor& grad, const Flags& needs,
                              const Flags& are_float32) {
  const bool for_x = needs[kX] || needs[kXStretch], for_w = needs[kWeight] || needs[kWStretch], for_bias = needs[kBias];
  const Tensor x = new_image(plan, shape_of(plan.layer.x), saved.device());
  const Tensor weight = new_image(plan, shape_of(plan.layer.w), saved.device());
  Backward call{};
  if (for_w) call.x_values = floats_of(x);
  if (for_x) call.w_values = floats_of(weight);
  call.saved = address<char>(saved);
  call.crops = true;
  run(plan, plan.start_backward, saved.device(), &call);

  const Geometry& shape = plan.layer.product.shape;
  if (shape.height == 1 && shape.width == 1 && shape.groups == 1) {
    const Tensor rows = grad.flatten(1);
    const auto product = [&](const Tensor& left, const Tensor& right, Trained operand) {
      return are_float32[operand] && plan.dtype != kFloat32 ? at::mm(left, right, at::kFloat) : at::mm(left, right);
    };
    return {for_x ? product(rows, weight.flatten(1), kX).view(x.sizes()) : Tensor(),
            for_w ? product(rows.t(), x.flatten(1), kWeight).view(weight.sizes()) : Tensor(),
            for_bias ? grad.sum({0, 2, 3}) : Tensor()};
  }
  const Padding& padding = plan.layer.x.padding;
  const auto [x_grad, w_grad, bias_grad] = at::convolution_backward(
      grad, x, weight, weight.sizes().slice(0, 1), {shape.stride_h, shape.stride_w}, {padding.top, padding.left},
      {shape.dilation_h, shape.dilation_w}, false, {0, 0}, shape.groups, {for_x, for_w, for_bias});
  return {for_x ? x_grad : Tensor(), for_w ? w_grad : Tensor(), for_bias ? bias_grad : Tensor()};
}

// Makes `grad` dense and, for a learned range, allocates `stretch_grad`.
OperandGradient operand_gradient(Tensor& grad, const Tensor& values, const Tensor& stretch, Tensor& stretch_grad) {
  if (grad.defined() && !is_dense(grad)) grad = grad.contiguous();
  if (stretch.defined()) stretch_grad = at::empty(stretch.sizes(), stretch.options());
  return {floats_of(grad), floats_of(values), address(stretch), address(stretch_grad)};
}

// Returns whether something traces the backward pass, transforms it or differentiates it.
bool must_see_operators(const Tensor& grad, const Tensor& saved) {
  const auto is_plain = [](const Tensor& tensor) {
    return tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return at::GradMode::is_enabled() || c10::impl::TorchDispatchModeTLS::stack_len() || !is_plain(grad) ||
         !is_plain(saved);
}

// Leaves the backward pass to the operator of this name in amnn/functional/bound.py.
variable_list general_backward(const BoundPlan& plan, const Tensor& grad, const variable_list& tensors,
                               const Flags& needs) {
  torch::jit::Stack stack{grad};
  for (const Tensor& tensor : tensors) stack.emplace_back(tensor.defined() ? Optional(tensor) : std::nullopt);
  c10::List<bool> listed_needs;
  for (int i = 0; i < kTrainedCount; ++i) listed_needs.push_back(needs[i]);
  stack.emplace_back(listed_needs);
  stack.emplace_back(shape_of(plan.layer.x));
  stack.emplace_back(shape_of(plan.layer.w));
  stack.emplace_back(std::vector<int64_t>(plan.settings, plan.settings + plan.setting_count));
  stack.emplace_back(bool(plan.channels_last));
  c10::Dispatcher::singleton().findSchemaOrThrow("amnn::general_backward", "").callBoxed(stack);
  variable_list grads;
  for (int i = 0; i < kTrainedCount; ++i) grads.push_back(needs[i] ? stack[i].toTensor() : Tensor());
  return grads;
}

struct Arguments {
  const Tensor& plan;
  const Forward& call;
};

// It saves the plan's bytes, and an operand itself only if its range is learned.
struct BoundProduct : torch::autograd::Function<BoundProduct> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight, const Optional& bias,
                        const Optional& x_stretch, const Optional& w_stretch, const Arguments& arguments) {
    const BoundPlan& plan = plan_in(arguments.plan);
    const Tensor saved = new_bytes(plan.saved_bytes, x.device());
    const Tensor out = run_forward(plan, arguments.call, saved);
    const Tensor* trained[kTrainedCount] = {&x, &weight, bias ? &*bias : nullptr, x_stretch ? &*x_stretch : nullptr,
                                            w_stretch ? &*w_stretch : nullptr};
    Flags needs, are_float32;
    for (int i = 0; i < kTrainedCount; ++i) {
      needs[i] = trained[i] && trained[i]->requires_grad();
      are_float32[i] = trained[i] && trained[i]->scalar_type() == at::kFloat;
    }
    const Tensor none;
    context->save_for_backward({saved, needs[kXStretch] ? x : none, needs[kXStretch] ? *x_stretch : none,
                                needs[kWStretch] ? weight : none, needs[kWStretch] ? *w_stretch : none});
    context->saved_data["plan"] = arguments.plan;
    context->saved_data["needs"] = int64_t(needs.to_ulong());
    context->saved_data["are_float32"] = int64_t(are_float32.to_ulong());
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& output_grads) {
    // The forward pass has settled the precision. Autocast could give a gradient a type that the kernels cannot read.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const BoundPlan& plan = plan_in(context->saved_data["plan"].toTensor());
    const Flags needs = context->saved_data["needs"].toInt();
    const variable_list tensors = context->get_saved_variables();
    const Tensor &grad = output_grads[0], &saved = tensors[0];
    variable_list grads;
    if (must_see_operators(grad, saved)) {
      grads = general_backward(plan, grad, tensors, needs);
    } else {
      const at::AutoDispatchBelowADInplaceOrView without_autograd;
      grads = float_gradients(plan, saved, grad, needs, context->saved_data["are_float32"].toInt());
      grads.resize(kTrainedCount);
      const OperandGradient x = operand_gradient(grads[kX], tensors[1], tensors[2], grads[kXStretch]);
      const OperandGradient w = operand_gradient(grads[kWeight], tensors[3], tensors[4], grads[kWStretch]);
      const bool learns = needs[kXStretch] || needs[kWStretch];
      const Tensor parts = learns ? new_bytes(kMaxParts * sizeof(float), saved.device()) : Tensor();
      run(plan, plan.finish_backward, saved.device(), address<char>(saved), &x, &w, address(parts));
    }
    grads.emplace_back();  // for the `Arguments`
    return grads;
  }
};

// Returns the output, or nothing if a tensor is not as the kernels read it. The general way then converts or refuses
// it. `weights` keeps the weight's saved bytes between evaluations, and `has_weights` says that they are up to date.
Optional bound_product(const Tensor& plan_bytes, const Tensor& x, const Tensor& weight, const Optional& bias,
                       const Tensor& entries, const Optional& x_stretch, const Optional& w_stretch,
                       const Tensor& x_bounds, const Optional& w_bounds, const Optional& shares, const Optional& planes,
                       const Optional& check, const Optional& shrink, double momentum, bool holds_zero,
                       const Optional& seen, const Optional& weights, bool has_weights) {
  const BoundPlan& plan = plan_in(plan_bytes);
  const Layer& layer = plan.layer;
  const auto is_operand = [&](const Tensor& tensor, const Operand& operand) {
    return tensor.device() == x.device() && tensor.sizes() == shape_of(operand) && dtype_of(tensor) >= 0 &&
           is_dense(tensor);
  };
  const auto is_list = [&](const Optional& tensor, int64_t count, at::ScalarType type = at::kFloat) {
    return !tensor || (tensor->device() == x.device() && tensor->scalar_type() == type && tensor->numel() == count &&
                       tensor->is_contiguous());
  };
  const Table& table = layer.product.table;
  const Optional float_bias = bias ? Optional(bias->tensor_data().to(at::kFloat).contiguous()) : std::nullopt;
  const bool has_operands = is_operand(x, layer.x) && (!layer.x.row_groups || is_nhwc(x)) &&
                            is_operand(weight, layer.w) && (!layer.product.per_kernel || weight.is_contiguous()) &&
                            is_list(float_bias, layer.w.batch) && (!bias || bias->dim() == 1);
  const bool has_table = is_list(entries, table.rows * table.columns, at::kInt) && is_list(check, 1) &&
                         (!plan.plane_bytes || (planes && is_list(planes, plan.plane_bytes, at::kChar))) &&
                         (layer.w.codes.scheme != kTable || shares) && is_list(shares, kTableSide);
  const bool has_ranges = (is_list(x_bounds, 2) || is_list(x_bounds, 4)) && is_list(x_stretch, 1) &&
                          is_list(w_bounds, 2) && is_list(w_stretch, layer.w.grid_images) && is_list(shrink, 2) &&
                          is_list(seen, 4) && is_list(weights, plan.weight_bytes, at::kByte);
  if (!has_operands || !has_table || !has_ranges) return std::nullopt;

  Forward call{floats_of(x), floats_of(weight)};
  call.entries = {entries.data_ptr(), kInt32};
  call.motion = {address(x_bounds), address(shrink), address(seen), float(momentum), holds_zero};
  call.planes = plan.plane_bytes ? address(planes) : nullptr;
  call.bias = address(float_bias);
  call.check = address(check);
  call.x_stretch = address(x_stretch);
  call.w_stretch = address(w_stretch);
  call.w_bounds = address(w_bounds);
  call.shares = address(shares);
  if (at::GradMode::is_enabled())
    return BoundProduct::apply(x, weight, bias, x_stretch, w_stretch, Arguments{plan_bytes, call});

  const Tensor saved = new_bytes(plan.saved_bytes, x.device());
  if (has_weights) {
    std::memcpy(address(saved), address(weights), plan.weight_bytes);
    call.weight.data = nullptr;
  }
  const Tensor out = run_forward(plan, call, saved);
  if (weights && !has_weights) std::memcpy(address(weights), address(saved), plan.weight_bytes);
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(amnn, library) { library.def("bound_product", bound_product); }

}  // namespace amnn
