// Runs a schedule on the calling thread and its helpers.
//
// A phase ends when its items are done, not when every thread has arrived, and whoever does the
// last item opens the next phase. So a thread that is asleep or has lost its core holds nobody up,
// unless it is in the middle of an item. Each thread starts with one contiguous range, which keeps
// its reads in one stream, and then takes half of what another has left.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "memory.h"
#include "schedule.h"

namespace samebit {

class ThreadPool {
 public:
  explicit ThreadPool(Index threads);
  ~ThreadPool();

  // One run at a time. With `timed`, each phase gets its seconds.
  Fault run(Schedule& schedule, bool timed);

 private:
  using Clock = std::chrono::steady_clock;

  struct Range {
    uint32_t first, end;
  };
  struct Seat {
    alignas(128) std::atomic<uint64_t> range{0};
    alignas(128) Workspace workspace{};
    Scratch scratch;
    alignas(128) std::atomic<int> cpu{-1};  // where its thread was last seen
    Clock::time_point moved;
  };

  void stop();
  void help(Index seat);
  void leave_shared_cpu(Index seat);
  void work(Index seat, Index done);
  bool claim(Index seat, Range& units);
  bool steal(Index seat, Range& units);
  bool open_next_phase(Index seat);
  void announce();
  void wait(Index seat, uint32_t seen);

  std::vector<Seat> seats_;
  std::vector<std::thread> helpers_;
  std::mutex mutex_;
  std::condition_variable woken_;

  // These belong to the thread that opens a phase. Others may read them once they hold an item.
  alignas(128) Phase* phase_ = nullptr;
  Phase *next_ = nullptr, *end_ = nullptr;
  bool timed_ = false;
  Clock::time_point opened_;

  alignas(128) std::atomic<Index> unfinished_{0};
  std::atomic<bool> opening_{false};

  alignas(128) std::atomic<uint32_t> news_{0};  // counts announcements
  std::atomic<int> sleepers_{0};
  std::atomic<bool> finished_{true}, stopping_{false};
  std::atomic<const char*> upcoming_{nullptr};  // weights to fetch while waiting
  std::atomic<Index> upcoming_bytes_{0};
};

}  // namespace samebit
