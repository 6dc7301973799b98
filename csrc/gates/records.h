// The structs that Python fills for the gate-level library; amnn/native/structs.py mirrors them.
#pragma once
#include "../interface.h"

namespace amnn {

// Nets are the constants 0 and 1, the inputs, and then one for each node, which reads only earlier nets.
struct Simulation {
  const int* sources;  // [node, 6], and -1 past a node's last input
  const uint64_t* truths;
  const int64_t* delays;
  const uint8_t* stimulus;  // [step, input]
  int64_t *transitions, *idle;
  int nodes, steps, inputs;
};

// Pairs go column by column. Their number is a multiple of 8 in each column, and arrays are padded to 256 of them.
struct Goal {
  const uint8_t* inputs;          // [256 pairs, input, 32]: a bit for each pair
  const float *target, *weights;  // by pair
  const float* bit_values;        // by output
  // With free columns, `target` is the inner product's vector, and these take the place of `weights`.
  const float *row_shares, *row_levers, *column_shares;
  int rows, columns, free_columns;
  float level_weight, shared_weight, target_square, error_floor;
};

// A circuit is three literals for each adder, and then one for each output.
struct Search {
  Goal goal;
  const uint16_t* start;
  uint16_t* best;  // [bin, circuit]: the least error that was seen with an area in each bin
  float *best_errors, *best_areas;
  int64_t* done;  // steps so far
  const int* stop;
  int64_t steps, seed;
  int inputs, adders, outputs, bins;
  float bin_area, budget, output_area, temperature;
};

}  // namespace amnn
