// Memory that the ranks of one machine share, and the all-gather that goes through it.
//
// A gather moves in rounds. In each, a rank copies a piece of its columns into its own slot, counts
// the round, and takes the others' pieces as their counts arrive. A rank has two slots and uses them
// in turn. It returns to one only after every rank has counted the round between, and so has read
// it. That leaves one wait a round.
#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "checks.h"

namespace samebit {

class Exchange {
 public:
  using Range = std::pair<Index, Index>;

  // `memory` starts as zeros. Its first word is set, from outside, to end every wait for good.
  Exchange(char* memory, Index bytes, Index rank, Index size);

  // `ranges` are each rank's bytes of a row. Every rank must make the same calls.
  void all_gather(const View& x, Index rows, const std::vector<Range>& ranges);
  bool is_aborted() const { return aborted_->load(); }

  const Index rank, size;

 private:
  struct alignas(128) Counter {
    std::atomic<uint32_t> rounds, sleepers;
  };

  char* slot(Index owner) const;
  bool wait_for(Counter& other) const;

  const std::atomic<uint32_t>* aborted_;
  Counter* counters_;
  char* slots_;
  Index slot_bytes_;
  uint32_t rounds_ = 0;
};

}  // namespace samebit
