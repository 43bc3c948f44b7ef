// The recurrent states that one chunk reads and writes.
#pragma once

#include "recurrent_ops.h"
#include "vectors.h"

namespace samebit {
namespace {

class ChunkStates {
 public:
  // `offset` is where an item's own part of a state begins.
  ChunkStates(const Recurrence& op, const Chunk& chunk, Index offset, Workspace& workspace)
      : op_(op), chunk_(chunk), offset_(offset), workspace_(workspace) {}

  // Null where the chunk starts from zeros.
  const float* initial() const { return chunk_.start ? at(route(0)[0]) : nullptr; }

  // Null where the state after this row of the chunk is not kept.
  float* after(Index row) const { return route(row)[1] < 0 ? nullptr : at(route(row)[1]); }

 private:
  const int32_t* route(Index row) const {
    return row_of<int32_t>(op_.routes, chunk_.first_row + row);
  }

  float* at(Index state) const {
    if (state >= 0 && state < op_.states.rows) return row_of<float>(op_.states, state) + offset_;
    workspace_.fault = Fault::state_number;
    return nullptr;
  }

  const Recurrence& op_;
  const Chunk& chunk_;
  const Index offset_;
  Workspace& workspace_;
};

}  // namespace
}  // namespace samebit
