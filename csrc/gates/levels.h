// The noise that a table adds to a layer's output when normal weights choose among its columns.
//
// It follows `column_use` in amnn/quantization/column_use.py, on fewer weights and scales, and adds the residue that
// the chosen columns share. The table goes column by column. Choosing a column for each weight bounds the speed.
#pragma once
#include <algorithm>
#include <cmath>

#include "records.h"

namespace amnn {

constexpr int kLanes = 8, kMaxRows = 256, kMaxColumns = 256, kWeights = 64;
constexpr float kReaches[] = {1.f, 1.25f, 1.55f, 1.9f, 2.3f, 2.8f};  // of the outermost level, in standard deviations

typedef float Floats8 __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline const Floats8& lanes(const float* at) { return *reinterpret_cast<const Floats8*>(at); }
inline float total(const Floats8& v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

// Each column as a line in the activation, whose variance counts as 1.
struct Lines {
  float means[kMaxColumns], levels[kMaxColumns], noise[kMaxColumns];
  float centre, half;  // of the levels' span
};

struct ColumnUse {
  float shares[kMaxColumns];  // of the weights that choose each column
  bool is_centred;            // whether the level 0 lies in the middle of the span
};

inline void fit_lines(const float* table, const Goal& goal, Lines& lines) {
  float all_noise = 0;
  for (int column = 0; column < goal.columns; ++column) {
    const float* entries = table + column * goal.rows;
    Floats8 sum = {}, moment = {}, squares = {};
    for (int row = 0; row < goal.rows; row += kLanes) {
      const Floats8 entry = lanes(entries + row) - entries[0], weighted = entry * lanes(goal.row_shares + row);
      sum += weighted, moment += weighted * lanes(goal.row_levers + row), squares += weighted * entry;
    }
    const float mean = total(sum), level = total(moment);
    lines.means[column] = mean + entries[0], lines.levels[column] = level;
    all_noise += lines.noise[column] = std::max(0.f, total(squares) - mean * mean - level * level);
  }
  // As in the table scheme, a column with far more noise than the others cannot be an end of the span.
  const float most_noise = 8 * all_noise / float(goal.columns) + 0.25f * goal.activation_variance;
  float low = INFINITY, high = -INFINITY;
  for (int column = 0; column < goal.columns; ++column) {
    if (lines.noise[column] > most_noise) continue;
    low = std::min(low, lines.levels[column]), high = std::max(high, lines.levels[column]);
  }
  lines.centre = (low + high) / 2, lines.half = (high - low) / 2;
}

// Writes the column that each weight chooses at this scale, and returns the mean error.
inline float choose_columns(const Lines& lines, const Goal& goal, float scale, Floats8* chosen) {
  Floats8 errors = {};
  for (int group = 0; group < kWeights / kLanes; ++group) {
    const Floats8 weights = lanes(goal.normal_weights + group * kLanes);
    Floats8 least = Floats8{} + INFINITY, own_noise = {}, own_column = {};
    for (int column = 0; column < goal.columns; ++column) {
      const Floats8 rounding = weights - (lines.levels[column] - lines.centre) * scale;
      const Floats8 noise = Floats8{} + lines.noise[column] * scale * scale, error = rounding * rounding + noise;
      const auto is_better = error < least;
      least = is_better ? error : least;
      own_noise = is_better ? noise : own_noise;
      own_column = is_better ? Floats8{} + float(column) : own_column;
    }
    errors += least + (goal.residue_harm - 1) * own_noise;
    chosen[group] = own_column;
  }
  return total(errors) / kWeights;
}

// Returns the mean square of the residue that the columns have in common.
inline float shared_residue(const float* table, const Goal& goal, const Lines& lines, const ColumnUse& use) {
  Floats8 squares = {};
  for (int row = 0; row < goal.rows; row += kLanes) {
    Floats8 shared = {};
    for (int column = 0; column < goal.columns; ++column) {
      const Floats8 line = lines.means[column] + lines.levels[column] * lanes(goal.row_levers + row);
      shared += (lanes(table + column * goal.rows + row) - line) * use.shares[column];
    }
    squares += shared * shared * lanes(goal.row_shares + row);
  }
  return total(squares);
}

inline float noise_of(const float* table, const Goal& goal, ColumnUse& use) {
  Lines lines;
  fit_lines(table, goal, lines);
  std::fill_n(use.shares, goal.columns, 0.f);
  use.is_centred = std::abs(lines.centre) < 1e-4f * lines.half;
  if (!(lines.half > 1e-3f)) return INFINITY;

  Floats8 chosen[kWeights / kLanes], best_chosen[kWeights / kLanes] = {};
  float least = INFINITY, best_scale = 0;
  for (float reach : kReaches) {
    const float scale = reach / lines.half, error = choose_columns(lines, goal, scale, chosen);
    if (!(error < least)) continue;
    least = error, best_scale = scale;
    for (int group = 0; group < kWeights / kLanes; ++group) best_chosen[group] = chosen[group];
  }
  for (int weight = 0; weight < kWeights; ++weight)
    use.shares[int(best_chosen[weight / kLanes][weight % kLanes])] += 1.f / kWeights;
  const float shared = shared_residue(table, goal, lines, use) * best_scale * best_scale;
  return least + goal.shared_weight / goal.level_weight * shared;
}

}  // namespace amnn
