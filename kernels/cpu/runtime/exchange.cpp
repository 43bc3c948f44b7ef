#include "exchange.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstring>
#include <thread>

#include "waiting.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace samebit {
namespace {

using namespace std::chrono_literals;

// std::atomic's own wait works within one process only, and has no time limit.
void sleep_while([[maybe_unused]] std::atomic<uint32_t>& word, [[maybe_unused]] uint32_t value) {
#ifdef __linux__
  const timespec limit{0, 250'000'000};  // to notice an abort
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit);
#else
  std::this_thread::sleep_for(200us);
#endif
}

void wake([[maybe_unused]] std::atomic<uint32_t>& word) {
#ifdef __linux__
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
#endif
}

// A rank's columns count as one run of bytes, row after row. Visits the part from `first` on.
template <class Copy>
void each_piece(const View& x, Index rows, Exchange::Range range, Index first, Index limit,
                Copy copy) {
  const Index width = range.second - range.first, end = std::min(rows * width, first + limit);
  for (Index at = first, bytes; at < end; at += bytes) {
    const Index column = at % width;
    bytes = std::min(width - column, end - at);
    copy(x.data + at / width * x.stride + range.first + column, at - first, bytes);
  }
}

}  // namespace

Exchange::Exchange(char* memory, Index bytes, Index rank, Index size) : rank(rank), size(size) {
  require_within(size, 1, 1 << 16, "the number of ranks");
  require_within(rank, 0, size - 1, "the rank");
  require(reinterpret_cast<std::uintptr_t>(memory) % alignof(Counter) == 0,
          "shared memory must start at a page");
  const Index header = (size + 1) * sizeof(Counter);
  slot_bytes_ = (bytes - header) / (2 * size) / 128 * 128;
  require(slot_bytes_ > 0, "the shared memory is too small for ", size, " ranks");
  aborted_ = reinterpret_cast<std::atomic<uint32_t>*>(memory);
  counters_ = reinterpret_cast<Counter*>(memory) + 1;
  slots_ = memory + header;
}

char* Exchange::slot(Index owner) const { return slots_ + (2 * owner + rounds_ % 2) * slot_bytes_; }

void Exchange::all_gather(const View& x, Index rows, const std::vector<Range>& ranges) {
  Index widest = 0;
  for (const auto& [start, end] : ranges) widest = std::max(widest, end - start);
  for (Index first = 0; first < rows * widest && !is_aborted(); first += slot_bytes_) {
    ++rounds_;
    each_piece(x, rows, ranges[rank], first, slot_bytes_, [&](char* own, Index at, Index bytes) {
      std::memcpy(slot(rank) + at, own, bytes);
    });
    counters_[rank].rounds = rounds_;
    if (counters_[rank].sleepers) wake(counters_[rank].rounds);
    for (Index distance = 1; distance < size; ++distance) {
      const Index other = (rank + distance) % size;
      if (!wait_for(counters_[other])) return;
      if (ranges[other] == ranges[rank]) continue;
      each_piece(x, rows, ranges[other], first, slot_bytes_, [&](char* own, Index at, Index bytes) {
        std::memcpy(own, slot(other) + at, bytes);
      });
    }
  }
}

// Another rank is one round behind this one, level with it, or one ahead. False after an abort.
bool Exchange::wait_for(Counter& other) const {
  const uint32_t behind = rounds_ - 1;
  wait_while([&] { return other.rounds == behind && !is_aborted(); },
             [&] {
               ++other.sleepers;
               sleep_while(other.rounds, behind);
               --other.sleepers;
             });
  return other.rounds != behind;
}

}  // namespace samebit
