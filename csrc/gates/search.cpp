// Anneals a circuit towards a table, under an area budget. One call runs one chain, on one thread.
//
// Every node is a full adder whose inputs may be inverted or constant, so it also stands for AND, OR, XOR and a half
// adder. Its area depends on which of these it is. A literal is twice a signal, plus 1 if inverted; signals are the
// constant 0, the inputs, and each node's sum and carry. A node reads only earlier signals, and unused nodes drift
// freely until a change connects them.
//
// Candidates are simulated on 256 pairs at a time, a bit for each. Turning those bits into numbers bounds the speed.
// Most candidates are ruinous, so the sum of squares stops as soon as it is too large to be accepted.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "records.h"

namespace amnn {
namespace {

constexpr int kChunk = 256, kLanes = 8, kMaxOutputs = 16, kMaxRows = 256;
constexpr int kStepsPerUpdate = 256;  // of the schedule, the progress and the stop flag

// Typical areas in µm² of ASAP7 cells, with their share of inverters. Python scales them to the real flow.
constexpr float kAnd = 0.068f, kXor = 0.131f, kHalfAdder = 0.165f, kMajority = 0.125f, kFullAdder = 0.245f;
constexpr float kMerged = 0.012f, kInverter = 0.044f;     // an AND inside a compound cell, such as AOI22
constexpr float kAreaWeight = 0.3f, kExcessWeight = 8.f;  // against the logarithm of the error

typedef uint64_t Bits __attribute__((vector_size(kChunk / 8), aligned(8)));
typedef float Floats8 __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Circuit = std::vector<uint16_t>;

inline const Floats8& lanes(const float* at) { return *reinterpret_cast<const Floats8*>(at); }
inline float total(const Floats8& v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

// Vigna's SplitMix64, which gives the same numbers everywhere.
struct Random {
  uint64_t state;

  uint32_t next() {
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9, z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return uint32_t((z ^ z >> 31) >> 32);
  }
  int below(int count) { return int(uint64_t(next()) * count >> 32); }
  float fraction() { return float((next() >> 8) + 1) / 16777216.f; }
};

struct Adder {
  uint16_t sum, in[3];  // its carry is the signal after its sum
};

constexpr int kBothPolarities = 3;

// How the needed nodes read a signal.
struct Reads {
  uint16_t count;
  uint8_t polarities;  // a bit for each in which a merged gate reads it
  bool may_merge;      // with its last reader
};

// What is left of a circuit without constants, wires and unused nodes.
struct Live {
  std::vector<Adder> adders;  // last first
  std::vector<uint8_t> used;  // by signal
  uint16_t outputs[kMaxOutputs];
  float area;
};

class Chain {
 public:
  explicit Chain(const Search& job)
      : job_(job),
        goal_(job.goal),
        first_(1 + job.inputs),
        signals_(first_ + 2 * job.adders),
        pairs_(goal_.rows * goal_.columns),
        random_{uint64_t(job.seed)},
        same_(signals_),
        resolved_(job.adders),
        bits_(2 * signals_ * kChunk / 64),
        table_(pairs_ + kChunk) {
    for (int byte = 0; byte < 256; ++byte)
      for (int lane = 0; lane < kLanes; ++lane) expanded_[byte * kLanes + lane] = float(byte >> lane & 1);
    for (int signal = 0; signal < first_; ++signal) same_[signal] = 2 * signal;
  }

  float area_of_start() {
    Live live;
    simplify(start(), live);
    return live.area;
  }

  void run() {
    Circuit now = start(), next;
    Live live, next_live;
    simplify(now, live);
    float error = error_of(live, INFINITY), temperature = 0, limit = 0, urgency = 0;
    const float excess = std::max(0.f, live.area - job_.budget);
    const auto price = [&](float area) {
      return kAreaWeight * area / job_.budget + kExcessWeight * std::max(0.f, area / limit - 1) * urgency;
    };
    remember(now, live.area, error);
    for (int64_t step = 0; step < job_.steps; ++step) {
      if (step % kStepsPerUpdate == 0) {
        __atomic_store_n(job_.done, step, __ATOMIC_RELAXED);
        if (__atomic_load_n(job_.stop, __ATOMIC_RELAXED)) return;
        const float progress = float(step) / float(job_.steps);
        temperature = job_.temperature * std::pow(0.1f, progress);
        urgency = 1 + 7 * progress;
        limit = job_.budget + excess * std::max(0.f, 1 - 2.5f * progress);
      }
      next = now;
      for (bool matters = false; !matters || random_.below(4) == 0;) matters |= mutate(next, live);
      simplify(next, next_live);
      const float slack = price(live.area) - price(next_live.area) - temperature * std::log(random_.fraction());
      const float allowed = (error + goal_.error_floor) * std::exp(slack) - goal_.error_floor;
      const float found = error_of(next_live, allowed);
      if (!(found <= allowed)) continue;
      std::swap(now, next), std::swap(live, next_live), error = found;
      remember(now, live.area, error);
    }
    __atomic_store_n(job_.done, job_.steps, __ATOMIC_RELAXED);
  }

 private:
  Circuit start() const { return Circuit(job_.start, job_.start + 3 * job_.adders + job_.outputs); }

  void remember(const Circuit& circuit, float area, float error) {
    const int bin = std::min(int(area / job_.bin_area), job_.bins - 1);
    if (!(error < job_.best_errors[bin])) return;
    job_.best_errors[bin] = error, job_.best_areas[bin] = area;
    std::copy(circuit.begin(), circuit.end(), job_.best + bin * circuit.size());
  }

  // A literal of a signal before `end`: sometimes a constant or an input, and mostly one that is in use.
  int literal_before(int end, const Live& live) {
    const int kind = random_.below(8);
    int signal = kind == 0 ? 0 : random_.below(kind == 1 ? first_ : end);
    for (int tries = 0; kind > 4 && tries < 4 && !live.used[signal]; ++tries) signal = random_.below(end);
    return 2 * signal + random_.below(2);
  }

  // Returns whether the change can matter.
  bool mutate(Circuit& circuit, const Live& live) {
    const int at = random_.below(int(circuit.size())), kind = random_.below(8);
    const bool is_output = at >= 3 * job_.adders;
    const int end = is_output ? signals_ : first_ + 2 * (at / 3), source = circuit[at] / 2;
    const bool matters = is_output || live.used[end] || live.used[end + 1];
    if (kind == 0) {
      circuit[at] ^= 1;
    } else if (kind <= 2 && matters && source >= first_) {  // all readers of a signal take another one
      const int node = (source - first_) / 2;
      const int other =
          kind == 1 ? circuit[3 * node + random_.below(3)] ^ random_.below(2) : literal_before(first_ + 2 * node, live);
      for (uint16_t& literal : circuit) literal = literal / 2 == source ? other ^ (literal & 1) : literal;
    } else {
      circuit[at] = literal_before(end, live);
    }
    return matters;
  }

  // Notes what the adder reads, and returns its area. Its own readers have been placed.
  //
  // An AND or OR that only one other reads merges with it into one cell, which makes a multiplexer cheap. Such cells
  // need an inverter for a signal that they read in both polarities.
  float place(const Adder& adder) {
    const Reads sum = reads_[adder.sum], carry = reads_[adder.sum + 1];
    const int constant = std::min({adder.in[0], adder.in[1], adder.in[2]});
    const bool is_full = constant > 1, is_and = !is_full && !sum.count;
    const bool merges = is_and && carry.count == 1 && carry.may_merge;
    float area = is_full       ? (sum.count ? kFullAdder : kMajority)
                 : is_and      ? (merges ? kMerged : kAnd)
                 : carry.count ? kHalfAdder
                               : kXor;
    for (int literal : adder.in) {
      Reads& reads = reads_[literal / 2];
      ++reads.count, reads.may_merge = is_and && !merges;
      if (!merges || literal <= 1 || reads.polarities == kBothPolarities) continue;
      reads.polarities |= 1 << ((literal ^ constant) & 1);
      area += reads.polarities == kBothPolarities ? kInverter : 0;
    }
    return area;
  }

  void simplify(const Circuit& circuit, Live& live) {
    const auto resolve = [&](int literal) { return uint16_t(same_[literal / 2] ^ (literal & 1)); };
    for (int node = 0; node < job_.adders; ++node) {
      const uint16_t sum = first_ + 2 * node;
      uint16_t a = resolve(circuit[3 * node]), b = resolve(circuit[3 * node + 1]), c = resolve(circuit[3 * node + 2]);
      if (a / 2 == c / 2) std::swap(b, c);
      if (b / 2 == c / 2) std::swap(a, c);
      const bool is_wire = a / 2 == b / 2;
      same_[sum] = is_wire ? c ^ a ^ b : 2 * sum;
      same_[sum + 1] = !is_wire ? 2 * sum + 2 : a == b ? a : c;
      resolved_[node] = {uint16_t(is_wire ? 0 : sum), {a, b, c}};
    }
    live.used.assign(signals_, 0), live.adders.clear(), live.area = 0;
    for (int output = 0; output < job_.outputs; ++output) {
      const int literal = circuit[3 * job_.adders + output];
      live.outputs[output] = resolve(literal), live.used[literal / 2] = 1;
      live.area += live.outputs[output] > 1 ? job_.output_area : 0;
    }
    reads_.assign(signals_, {});
    for (int output = 0; output < job_.outputs; ++output) ++reads_[live.outputs[output] / 2].count;
    for (int node = job_.adders - 1; node >= 0; --node) {
      const Adder& adder = resolved_[node];
      const int own = first_ + 2 * node;
      if (live.used[own] || live.used[own + 1])  // also through wires, where a change would matter
        for (int i = 0; i < 3; ++i) live.used[circuit[3 * node + i] / 2] = 1;
      if (!reads_[own].count && !reads_[own + 1].count) continue;
      live.area += place(adder);
      live.adders.push_back(adder);
    }
  }

  // Writes one chunk's outputs into the table. Returns the number of its pairs.
  int simulate(const Live& live, int chunk) {
    Bits* bits = reinterpret_cast<Bits*>(bits_.data());  // by literal
    bits[1] = ~bits[0];
    for (int input = 0; input < job_.inputs; ++input) {
      std::memcpy(&bits[2 + 2 * input], goal_.inputs + (chunk * job_.inputs + input) * sizeof(Bits), sizeof(Bits));
      bits[3 + 2 * input] = ~bits[2 + 2 * input];
    }
    for (auto adder = live.adders.rbegin(); adder != live.adders.rend(); ++adder) {
      const Bits a = bits[adder->in[0]], b = bits[adder->in[1]], c = bits[adder->in[2]];
      const Bits sum = a ^ b ^ c, carry = (a & b) | (c & (a ^ b));
      Bits* out = bits + 2 * adder->sum;
      out[0] = sum, out[1] = ~sum, out[2] = carry, out[3] = ~carry;
    }
    const int count = std::min(kChunk, pairs_ - chunk * kChunk);
    constexpr int kAtOnce = 4;  // groups of lanes, whose sums stay in registers
    for (int first = 0; first < count / kLanes; first += kAtOnce) {
      Floats8 values[kAtOnce] = {};
      for (int output = 0; output < job_.outputs; ++output) {
        if (live.outputs[output] == 0) continue;
        const uint8_t* bytes = reinterpret_cast<const uint8_t*>(bits + live.outputs[output]) + first;
        for (int i = 0; i < kAtOnce; ++i) values[i] += goal_.bit_values[output] * lanes(expanded_ + bytes[i] * kLanes);
      }
      std::memcpy(&table_[chunk * kChunk + first * kLanes], values, sizeof(values));
    }
    return count;
  }

  // Something above `allowed` may stand for any larger error.
  float error_of(const Live& live, float allowed) {
    if (allowed < 0) return INFINITY;
    const int chunks = (pairs_ + kChunk - 1) / kChunk;
    float error = 0;
    for (int turn = 0; turn < chunks && error <= allowed; ++turn) {
      const int chunk = (turn * 157 + 107) & (chunks - 1), count = simulate(live, chunk);  // spread over the table
      if (goal_.free_columns) continue;
      Floats8 squares = {};
      for (int pair = chunk * kChunk; pair < chunk * kChunk + count; pair += kLanes) {
        const Floats8 difference = lanes(&table_[pair]) - lanes(goal_.target + pair);
        squares += difference * difference * lanes(goal_.weights + pair);
      }
      error += total(squares);
    }
    return goal_.free_columns ? angle_error() : error;
  }

  // The squared tangent of the angle to the target, in the inner product that amnn/hardware/goals.py describes.
  float angle_error() const {
    Floats8 with_target = {}, squares = {}, shared[kMaxRows / kLanes];
    const int groups = goal_.rows / kLanes;
    std::fill_n(shared, groups, Floats8{});
    double means = 0, levels = 0, mean = 0, level = 0;  // of squares, and plain
    for (int column = 0; column < goal_.columns; ++column) {
      const float *entries = &table_[column * goal_.rows], share = goal_.column_shares[column];
      Floats8 sum = {}, moment = {};
      for (int group = 0; group < groups; ++group) {
        const int row = group * kLanes;
        const Floats8 t = lanes(entries + row) - entries[0], weighted = t * lanes(goal_.row_shares + row);
        sum += weighted, moment += weighted * lanes(goal_.row_levers + row), squares += weighted * t * share;
        with_target += t * lanes(goal_.target + column * goal_.rows + row), shared[group] += t * share;
      }
      const double own_mean = total(sum), own_level = total(moment);
      means += share * own_mean * own_mean, levels += share * own_level * own_level;
      mean += share * own_mean, level += share * own_level;
    }
    Floats8 common = {};
    for (int group = 0; group < groups; ++group)
      common += shared[group] * shared[group] * lanes(goal_.row_shares + group * kLanes);
    const double square = std::max(0., total(squares) - means - levels) +
                          goal_.level_weight * (levels - level * level) +
                          goal_.shared_weight * std::max(0., total(common) - mean * mean - level * level);
    const double along = total(with_target);
    return along > 1e-4 ? float(std::max(0., square * goal_.target_square / (along * along) - 1)) : INFINITY;
  }

  const Search& job_;
  const Goal& goal_;
  const int first_, signals_, pairs_;  // `first_` is the first node's sum
  Random random_;
  std::vector<uint16_t> same_;  // the literal that each signal is equal to
  std::vector<Adder> resolved_;
  std::vector<Reads> reads_;  // by signal
  std::vector<uint64_t> bits_;
  std::vector<float> table_;
  float expanded_[256 * kLanes];  // each byte's bits
};

}  // namespace

// Writes the start's area into the first of `best_areas`. It needs no goal.
AMNN_EXPORT int estimate(const Device*, const Search* job) {
  *job->best_areas = Chain(*job).area_of_start();
  return 0;
}

AMNN_EXPORT int search(const Device*, const Search* job) {
  Chain(*job).run();
  return 0;
}

}  // namespace amnn
