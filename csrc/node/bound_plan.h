// A plan as layer_node.cpp takes it. amnn/functional/bound.py fills it in, once for each kind of call.
#pragma once
#include "../interface.h"

namespace amnn {

constexpr int kMostSettings = 64;

struct BoundPlan {
  Device device;  // without its stream and its threads, which can change from call to call
  Layer layer;
  void *forward, *start_backward, *finish_backward;  // the functions of passes.h, in the device's own library
  void* error_text;                                  // null on the CPU, whose functions cannot fail
  int64_t saved_bytes, workspace_bytes;
  int64_t weight_bytes;      // the start of the saved bytes, which the input does not change
  int64_t plane_bytes;       // 0 if the kernel reads no planes
  int dtype, channels_last;  // of the output
  int setting_count;
  int settings[kMostSettings];  // as an operator takes them
};

}  // namespace amnn
