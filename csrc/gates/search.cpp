// Anneals a circuit towards a table, within a budget of area or energy. One call runs one chain, on one thread.
//
// Every node is a full adder whose inputs may be inverted or constant, so it also stands for AND, OR, XOR and a half
// adder. Its area depends on which of these it is. A literal is twice a signal, plus 1 if inverted; signals are the
// constant 0, the inputs, and each node's sum and carry. A node reads only earlier signals, and unused nodes drift
// freely until a change connects them.
//
// Candidates are simulated on 256 pairs at a time, a bit for each. Turning those bits into numbers bounds the speed.
// Most candidates are ruinous, so the sum of squares stops as soon as it is too large to be accepted. For the energy,
// a sample of the operands' changes is simulated in the same way, without delays.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "levels.h"
#include "records.h"

namespace amnn {
namespace {

constexpr int kChunk = 256, kMaxOutputs = 16;
constexpr int kStepsPerUpdate = 256;  // of the schedule, the progress and the stop flag

// Typical figures of ASAP7 cells, with their share of inverters and glitches. Python scales them to the real flow.
struct Kind {
  float area;                                  // in µm²
  float per_input_change, per_output_change;  // in fJ
};
constexpr Kind kAnd{0.068f, 0.12f, 0.15f}, kXor{0.131f, 0.25f, 0.35f}, kHalfAdder{0.165f, 0.28f, 0.35f};
constexpr Kind kMajority{0.125f, 0.25f, 0.35f}, kFullAdder{0.245f, 0.55f, 0.6f};
constexpr Kind kMerged{0.012f, 0.13f, -0.12f};  // an AND inside a compound cell, such as AOI22. Its output is no net
constexpr float kInverterArea = 0.044f;
constexpr float kCostWeight = 0.3f, kExcessWeight = 8.f;  // against the logarithm of the error

typedef uint64_t Bits __attribute__((vector_size(kChunk / 8), aligned(8)));
using Circuit = std::vector<uint16_t>;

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
  std::vector<float> charges;  // by signal: the energy of one change
  uint16_t outputs[kMaxOutputs];
  int changing_outputs;
  float area, cost;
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
        earlier_bits_(bits_.size()),
        table_(pairs_ + kChunk) {
    for (int byte = 0; byte < 256; ++byte)
      for (int lane = 0; lane < kLanes; ++lane) expanded_[byte * kLanes + lane] = float(byte >> lane & 1);
    for (int signal = 0; signal < first_; ++signal) same_[signal] = 2 * signal;
  }

  float cost_of_start() {
    Live live;
    simplify(start(), live);
    if (goal_.free_levels) error_of(live, INFINITY);
    return cost_of(live);
  }

  void run() {
    Circuit now = start(), next;
    Live live, next_live;
    simplify(now, live);
    float error = error_of(live, INFINITY), temperature = 0, limit = 0, urgency = 0;
    live.cost = cost_of(live);
    const float excess = std::max(0.f, live.cost - job_.budget);
    const auto price = [&](float cost) {
      return kCostWeight * cost / job_.budget + kExcessWeight * std::max(0.f, cost / limit - 1) * urgency;
    };
    remember(now, live.cost, error);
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
      const float luck = temperature * std::log(random_.fraction());
      const auto allowed = [&](float cost) {
        return (error + goal_.error_floor) * std::exp(price(live.cost) - price(cost) - luck) - goal_.error_floor;
      };
      float next_error;
      if (goal_.free_levels) {  // the cost depends on the columns that the weights choose
        next_error = error_of(next_live, INFINITY);
        if (!(next_error <= allowed(0))) continue;
        next_live.cost = cost_of(next_live);
      } else {
        next_live.cost = cost_of(next_live);
        next_error = error_of(next_live, allowed(next_live.cost));
      }
      if (!(next_error <= allowed(next_live.cost))) continue;
      std::swap(now, next), std::swap(live, next_live), error = next_error;
      remember(now, live.cost, error);
    }
    __atomic_store_n(job_.done, job_.steps, __ATOMIC_RELAXED);
  }

 private:
  Circuit start() const { return Circuit(job_.start, job_.start + 3 * job_.adders + job_.outputs); }

  void remember(const Circuit& circuit, float cost, float error) {
    const int bin = std::clamp(int(cost / job_.bin_width), 0, job_.bins - 1);
    if (!(error < job_.best_errors[bin])) return;
    job_.best_errors[bin] = error, job_.best_costs[bin] = cost;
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

  // Notes what the adder reads, and adds its area and its charges. Its own readers have been placed.
  //
  // An AND or OR that only one other reads merges with it into one cell, which makes a multiplexer cheap. Such cells
  // need an inverter for a signal that they read in both polarities.
  void place(const Adder& adder, Live& live) {
    const Reads sum = reads_[adder.sum], carry = reads_[adder.sum + 1];
    const int constant = std::min({adder.in[0], adder.in[1], adder.in[2]});
    const bool is_full = constant > 1, is_and = !is_full && !sum.count;
    const bool merges = is_and && carry.count == 1 && carry.may_merge;
    const Kind& kind = is_full       ? (sum.count ? kFullAdder : kMajority)
                       : is_and      ? (merges ? kMerged : kAnd)
                       : carry.count ? kHalfAdder
                                     : kXor;
    if (sum.count) live.charges[adder.sum] += kind.per_output_change;
    if (carry.count) live.charges[adder.sum + 1] += kind.per_output_change;
    float area = kind.area;
    for (int literal : adder.in) {
      live.charges[literal / 2] += kind.per_input_change;
      Reads& reads = reads_[literal / 2];
      ++reads.count, reads.may_merge = is_and && !merges;
      if (!merges || literal <= 1 || reads.polarities == kBothPolarities) continue;
      reads.polarities |= 1 << ((literal ^ constant) & 1);
      area += reads.polarities == kBothPolarities ? kInverterArea : 0;
    }
    live.area += area;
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
    live.used.assign(signals_, 0), live.charges.assign(signals_, 0), live.adders.clear();
    live.area = 0, live.changing_outputs = 0;
    for (int output = 0; output < job_.outputs; ++output) {
      const int literal = circuit[3 * job_.adders + output];
      live.outputs[output] = resolve(literal), live.used[literal / 2] = 1;
      live.changing_outputs += live.outputs[output] > 1;
      live.charges[live.outputs[output] / 2] += job_.pricing.per_output_change;
    }
    reads_.assign(signals_, {});
    for (int output = 0; output < job_.outputs; ++output) ++reads_[live.outputs[output] / 2].count;
    for (int node = job_.adders - 1; node >= 0; --node) {
      const Adder& adder = resolved_[node];
      const int own = first_ + 2 * node;
      if (live.used[own] || live.used[own + 1])  // also through wires, where a change would matter
        for (int i = 0; i < 3; ++i) live.used[circuit[3 * node + i] / 2] = 1;
      if (!reads_[own].count && !reads_[own + 1].count) continue;
      place(adder, live);
      live.adders.push_back(adder);
    }
  }

  // Returns the bits of every literal, for one chunk of inputs.
  const Bits* propagate(const Live& live, const uint8_t* inputs, int chunk, std::vector<uint64_t>& words) {
    Bits* bits = reinterpret_cast<Bits*>(words.data());
    bits[1] = ~bits[0];
    for (int input = 0; input < job_.inputs; ++input) {
      std::memcpy(&bits[2 + 2 * input], inputs + (chunk * job_.inputs + input) * sizeof(Bits), sizeof(Bits));
      bits[3 + 2 * input] = ~bits[2 + 2 * input];
    }
    for (auto adder = live.adders.rbegin(); adder != live.adders.rend(); ++adder) {
      const Bits a = bits[adder->in[0]], b = bits[adder->in[1]], c = bits[adder->in[2]];
      const Bits sum = a ^ b ^ c, carry = (a & b) | (c & (a ^ b));
      Bits* out = bits + 2 * adder->sum;
      out[0] = sum, out[1] = ~sum, out[2] = carry, out[3] = ~carry;
    }
    return bits;
  }

  // Returns the mean energy of a change, for one group of changes.
  float energy_of(const Live& live, int group) {
    const Bits* before = propagate(live, job_.pricing.changes, 2 * group, earlier_bits_);
    const Bits* after = propagate(live, job_.pricing.changes, 2 * group + 1, bits_);
    float energy = 0;
    for (int signal = 1; signal < signals_; ++signal) {
      if (live.charges[signal] == 0) continue;
      const Bits changed = before[2 * signal] ^ after[2 * signal];
      int count = 0;
      for (int word = 0; word < kChunk / 64; ++word) count += __builtin_popcountll(changed[word]);
      energy += live.charges[signal] * float(count);
    }
    return energy / kChunk;
  }

  // With free levels, the circuit must be the one that `error_of` saw last.
  float cost_of(const Live& live) {
    const Pricing& pricing = job_.pricing;
    float cost = pricing.per_output * float(live.changing_outputs);
    if (goal_.free_levels && !use_.is_centred) cost += pricing.off_centre;
    if (!pricing.groups) return cost + live.area;
    for (int group = 0; group < pricing.groups; ++group) {
      const float share = goal_.free_levels ? use_.shares[group] : 1.f / float(pricing.groups);
      if (share > 0) cost += share * energy_of(live, group);
    }
    return cost;
  }

  // Writes one chunk's outputs into the table. Returns the number of its pairs.
  int simulate(const Live& live, int chunk) {
    const Bits* bits = propagate(live, goal_.inputs, chunk, bits_);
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
    if (goal_.free_levels) return noise_of(table_.data(), goal_, use_);
    return goal_.free_columns ? angle_error() : error;
  }

  // The squared tangent of the angle to the target, in the inner product that amnn/hardware/search/goals.py describes.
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
  std::vector<uint64_t> bits_, earlier_bits_;
  ColumnUse use_;
  std::vector<float> table_;
  float expanded_[256 * kLanes];  // each byte's bits
};

}  // namespace

// Writes the start's cost into the first of `best_costs`. It needs a goal only if the levels are free.
AMNN_EXPORT int estimate(const Device*, const Search* job) {
  *job->best_costs = Chain(*job).cost_of_start();
  return 0;
}

AMNN_EXPORT int search(const Device*, const Search* job) {
  Chain(*job).run();
  return 0;
}

}  // namespace amnn
