// One run of a program: phases that follow one another, each made of independent items.
#pragma once

#include <algorithm>
#include <vector>

#include "checks.h"

namespace samebit {

struct Phase {
  const char* name;
  void (*call)(const Phase&, Index first, Index end, Workspace&);
  void (*kernel)();
  const void* op;
  Index items;
  Index grain;  // items in the unit that a thread takes
  // The weights that this phase reads or, if it has none, the next that does.
  const char* weights = nullptr;
  Index weight_bytes = 0;
  double seconds = 0;

  Index units() const { return ceil_div(items, grain); }
};

// Handing work to another thread costs about this many cycles, so less is not worth sharing.
constexpr Index kUnitCycles = 2000;

struct Schedule {
  std::vector<Phase> phases;
  Index scratch_bytes = 0;  // for each thread
  Index threads = 1;

  // `op` must outlive the run. `cycles` is a rough cost of one item.
  template <class Op>
  void add(const char* name, Kernel<Op> kernel, const Op& op, Index items, Index cycles,
           Index scratch = 0) {
    if (items == 0) return;
    const auto call = [](const Phase& phase, Index first, Index end, Workspace& workspace) {
      const auto typed = reinterpret_cast<Kernel<Op>>(phase.kernel);
      for (Index item = first; item < end; ++item) {
        typed(*static_cast<const Op*>(phase.op), item, workspace);
      }
    };
    const Index grain = std::max(ceil_div(kUnitCycles, cycles + 1), ceil_div(items, kMaxSize));
    phases.push_back({name, call, reinterpret_cast<void (*)()>(kernel), &op, items, grain});
    scratch_bytes = std::max(scratch_bytes, scratch);
  }
};

}  // namespace samebit
