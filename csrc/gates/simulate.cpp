// Counts the transitions of a netlist with inertial delays, as a Verilog simulator would.
//
// The netlist has no loop, so it needs no event queue: for each change of the inputs, every node merges its sources'
// times of change into its own. Its time is proportional to the number of transitions.
#include <algorithm>
#include <vector>

#include "records.h"

namespace amnn {

constexpr int kMaxSources = 6;
constexpr int64_t kNever = INT64_MAX;

struct Net {
  int value = 0;              // before this change of the inputs
  size_t first = 0, end = 0;  // its part of the list of times
};

// Appends the times at which a node's output changes. Returns how many changes of its sources made no difference.
static int64_t follow(const int* sources, uint64_t truth, int64_t delay, const std::vector<Net>& nets, Net& own,
                      std::vector<int64_t>& times) {
  size_t next[kMaxSources];
  int count = 0, pattern = 0;
  for (; count < kMaxSources && sources[count] >= 0; ++count)
    next[count] = nets[sources[count]].first, pattern |= nets[sources[count]].value << count;
  const auto time_of = [&](int i) { return next[i] < nets[sources[i]].end ? times[next[i]] : kNever; };
  int wanted = own.value = truth >> pattern & 1;
  int64_t idle = 0;
  own.first = times.size();
  for (;;) {
    int64_t now = kNever, changed = 0;
    for (int i = 0; i < count; ++i) now = std::min(now, time_of(i));
    if (now == kNever) break;
    for (int i = 0; i < count; ++i)
      if (time_of(i) == now) ++next[i], ++changed, pattern ^= 1 << i;
    if (int(truth >> pattern & 1) == wanted) {
      idle += changed;
      continue;
    }
    wanted ^= 1;
    if (times.size() > own.first && times.back() > now)
      times.pop_back();  // the pulse is too short to pass
    else
      times.push_back(now + delay);
  }
  own.end = times.size();
  return idle;
}

AMNN_EXPORT int simulate(const Device*, const Simulation* job) {
  const int first_node = 2 + job->inputs;
  std::vector<Net> nets(first_node + job->nodes);
  std::vector<int64_t> times;
  nets[1].value = 1;
  for (int change = 0; change < job->changes; ++change) {
    const uint8_t *before = job->stimulus + int64_t(2 * change) * job->inputs, *after = before + job->inputs;
    times.assign(1, 0);
    for (int i = 0; i < job->inputs; ++i) nets[2 + i] = {before[i], 0, size_t(before[i] != after[i])};
    for (int node = 0; node < job->nodes; ++node)
      job->idle[first_node + node] += follow(job->sources + kMaxSources * node, job->truths[node], job->delays[node],
                                             nets, nets[first_node + node], times);
    for (size_t net = 0; net < nets.size(); ++net) job->transitions[net] += nets[net].end - nets[net].first;
  }
  return 0;
}

}  // namespace amnn
