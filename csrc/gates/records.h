// The structs that Python fills for the gate-level library; amnn/native/structs.py mirrors them.
#pragma once
#include "../interface.h"

namespace amnn {

// Nets are the constants 0 and 1, the inputs, and then one for each node, which reads only earlier nets.
struct Simulation {
  const int* sources;  // [node, 6], and -1 past a node's last input
  const uint64_t* truths;
  const int64_t* delays;
  const uint8_t* stimulus;  // [change, 2, input]: the inputs before and after each change
  int64_t *transitions, *idle;
  int nodes, changes, inputs;
};

// Pairs go column by column. Their number is a multiple of 8 in each column, and arrays are padded to 256 of them.
struct Goal {
  const uint8_t* inputs;          // [256 pairs, input, 32]: a bit for each pair
  const float *target, *weights;  // by pair
  const float* bit_values;        // by output
  // With free columns, `target` is the inner product's vector, and these take the place of `weights`.
  const float *row_shares, *row_levers, *column_shares;
  const float* normal_weights;  // 64 quantiles, which choose among the columns if the levels are free too
  int rows, columns, free_columns, free_levels;
  float level_weight, shared_weight, residue_harm, target_square, error_floor, activation_variance;
};

// A circuit's cost is its area in µm², or its energy in fJ if there are changes to simulate.
struct Pricing {
  // [group, 2, input, 32]: the inputs before and after 256 changes. With free levels, each column has a group.
  const uint8_t* changes;
  int groups;
  float per_output, per_output_change;
  float off_centre;  // what the activations' sum costs, which free levels need unless they are symmetric
};

// A circuit is three literals for each adder, and then one for each output.
struct Search {
  Goal goal;
  Pricing pricing;
  const uint16_t* start;
  uint16_t* best;  // [bin, circuit]: the least error that was seen with a cost in each bin
  float *best_errors, *best_costs;
  int64_t* done;  // steps so far
  const int* stop;
  int64_t steps, seed;
  int inputs, adders, outputs, bins;
  float bin_width, budget, temperature;
};

}  // namespace amnn
