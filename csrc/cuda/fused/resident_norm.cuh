// What channel_norm.cu tries first. A pass returns kNotResident if the tensor or the device does not suit it.
#pragma once
#include "channel_walk.cuh"

namespace amnn {

constexpr int kNotResident = cudaErrorCooperativeLaunchTooLarge;

int64_t resident_sum_count(const Device& device);
int resident_norm(const Device& device, const Plan& plan, const Parameters& p, const Tensors& t, Sums* sums);
int resident_norm_backward(const Device& device, const Plan& plan, int activation, const Tensors& t, Sums* sums,
                           float* parameter_grads);

}  // namespace amnn
