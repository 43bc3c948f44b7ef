#include "thread_pool.h"

#include <sched.h>

#include <bit>
#include <utility>

#include "float_mode.h"
#include "waiting.h"

namespace samebit {
namespace {

using namespace std::chrono_literals;
using std::memory_order_acq_rel, std::memory_order_acquire, std::memory_order_relaxed,
    std::memory_order_release;

constexpr auto kStayTime = 5ms;  // between two moves to another CPU
constexpr Index kFetchBytes = 256 << 10;

}  // namespace

ThreadPool::ThreadPool(Index threads) : seats_(threads) {
  try {
    for (Index seat = 1; seat < threads; ++seat) {
      helpers_.emplace_back(&ThreadPool::help, this, seat);
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  announce();
  for (std::thread& helper : helpers_) helper.join();
}

Fault ThreadPool::run(Schedule& schedule, bool timed) {
  for (Seat& seat : seats_) seat.scratch.reserve(schedule.scratch_bytes);
  const FloatMode mode;
  phase_ = nullptr, next_ = schedule.phases.data(), end_ = next_ + schedule.phases.size();
  timed_ = timed;
  finished_.store(false, memory_order_relaxed);
  for (Index done = open_next_phase(0); !finished_.load(memory_order_acquire); done = 0) {
    const uint32_t seen = news_.load(memory_order_acquire);
    leave_shared_cpu(0);
    work(0, done);
    if (!finished_.load(memory_order_acquire)) wait(0, seen);
  }
  Fault fault = Fault::none;
  for (Seat& seat : seats_) {
    if (seat.workspace.fault != Fault::none) {
      fault = std::exchange(seat.workspace.fault, Fault::none);
    }
  }
  return fault;
}

void ThreadPool::help(Index seat) {
  const FloatMode mode;
  while (true) {
    const uint32_t seen = news_.load(memory_order_acquire);
    if (stopping_) return;
    leave_shared_cpu(seat);
    work(seat, 0);
    wait(seat, seen);
  }
}

// Linux often wakes a helper on the CPU of the thread that woke it, and may leave the two there for
// many milliseconds. So a helper moves itself to a CPU that the pool does not use, and is then free
// to go anywhere again. The calling thread is the host's, and only says where it is.
void ThreadPool::leave_shared_cpu([[maybe_unused]] Index seat) {
#ifdef __linux__
  Seat& own = seats_[seat];
  const int cpu = sched_getcpu();
  if (own.cpu.load(memory_order_relaxed) != cpu) own.cpu.store(cpu, memory_order_relaxed);
  const auto is_here = [&](const Seat& other) {
    return other.cpu.load(memory_order_relaxed) == cpu;
  };
  if (std::none_of(seats_.begin(), seats_.begin() + seat, is_here)) return;
  if (Clock::now() - own.moved < kStayTime) return;
  own.moved = Clock::now();
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  if (CPU_COUNT(&allowed) < Index(seats_.size())) return;
  cpu_set_t unused = allowed;
  for (const Seat& other : seats_) CPU_CLR(other.cpu.load(memory_order_relaxed), &unused);
  if (sched_setaffinity(0, sizeof unused, &unused) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

// A phase cannot end while this thread has finished units that it has not reported.
void ThreadPool::work(Index seat, Index done) {
  Workspace& workspace = seats_[seat].workspace;
  do {
    workspace.tag = -1;
    for (Range units; claim(seat, units) || steal(seat, units); done += units.end - units.first) {
      const Phase& phase = *phase_;
      workspace.scratch = seats_[seat].scratch.data();
      phase.call(phase, units.first * phase.grain, std::min(phase.items, units.end * phase.grain),
                 workspace);
    }
    if (done == 0 || unfinished_.fetch_sub(done, memory_order_acq_rel) != done) return;
    done = open_next_phase(seat);
  } while (done);
}

bool ThreadPool::claim(Index seat, Range& units) {
  std::atomic<uint64_t>& range = seats_[seat].range;
  for (uint64_t seen = range.load(memory_order_relaxed);;) {
    const auto [first, end] = std::bit_cast<Range>(seen);
    if (first == end) return false;
    units = {first, first + 1};
    if (range.compare_exchange_weak(seen, std::bit_cast<uint64_t>(Range{first + 1, end}),
                                    memory_order_acq_rel))
      return true;
  }
}

bool ThreadPool::steal(Index seat, Range& units) {
  const Index count = seats_.size();
  for (Index distance = 1; distance < count; ++distance) {
    std::atomic<uint64_t>& range = seats_[(seat + distance) % count].range;
    for (uint64_t seen = range.load(memory_order_relaxed);;) {
      const auto [first, end] = std::bit_cast<Range>(seen);
      if (first == end) break;
      units = {first + (end - first) / 2, end};
      if (!range.compare_exchange_weak(seen, std::bit_cast<uint64_t>(Range{first, units.first}),
                                       memory_order_acq_rel))
        continue;
      // Offer all but one again, unless the opener may yet fill this seat, or just has.
      std::atomic<uint64_t>& own = seats_[seat].range;
      if (units.end - units.first > 1 && !opening_.load(memory_order_acquire)) {
        const auto left = std::bit_cast<Range>(own.load(memory_order_relaxed));
        if (left.first != left.end) return true;
        own.store(std::bit_cast<uint64_t>(Range{units.first + 1, end}), memory_order_release);
        units.end = units.first + 1;
      }
      return true;
    }
  }
  return false;
}

// Runs phases that are too small to share, and opens the next that is not. Opening counts as one
// more unit, which the caller must report. False when the schedule has ended.
bool ThreadPool::open_next_phase(Index seat) {
  const Index threads = seats_.size();
  while (true) {
    if (timed_) {
      const auto before = std::exchange(opened_, Clock::now());
      if (phase_) phase_->seconds = std::chrono::duration<double>(opened_ - before).count();
    }
    if (next_ == end_) {
      finished_.store(true, memory_order_release);
      if (seat != 0) announce();
      return false;
    }
    phase_ = next_++;
    if (threads > 1 && phase_->units() > 1) break;
    Workspace& workspace = seats_[seat].workspace;
    workspace.scratch = seats_[seat].scratch.data(), workspace.tag = -1;
    phase_->call(*phase_, 0, phase_->items, workspace);
  }

  const Index units = phase_->units();
  opening_.store(true, memory_order_relaxed);
  unfinished_.store(units + 1, memory_order_relaxed);
  for (Index i = 0; i < threads; ++i) {
    const Range range{uint32_t(ceil_div(units * i, threads)),
                      uint32_t(ceil_div(units * (i + 1), threads))};
    seats_[i].range.store(std::bit_cast<uint64_t>(range), memory_order_release);
  }
  opening_.store(false, memory_order_release);
  upcoming_.store(next_ == end_ ? nullptr : next_->weights, memory_order_relaxed);
  upcoming_bytes_.store(next_ == end_ ? 0 : next_->weight_bytes, memory_order_relaxed);
  announce();
  return true;
}

void ThreadPool::announce() {
  ++news_;
  if (sleepers_ == 0) return;
  {
    const std::lock_guard lock(mutex_);
  }  // a sleeper has either seen the news or is waiting
  woken_.notify_all();
}

void ThreadPool::wait(Index seat, uint32_t seen) {
  const auto quiet = [&] { return news_.load() == seen; };

  // Memory would stand idle now, so start on this seat's share of the next weights. The addresses
  // may be stale, which does a prefetch no harm.
  const Index share = upcoming_bytes_.load(memory_order_relaxed) / Index(seats_.size());
  const auto start =
      reinterpret_cast<std::uintptr_t>(upcoming_.load(memory_order_relaxed)) + share * seat;
  for (Index at = 0; at < std::min(share, kFetchBytes) && quiet(); at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
  }

  wait_while(quiet, [&] {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    woken_.wait(lock, [&] { return !quiet(); });
    --sleepers_;
  });
}

}  // namespace samebit
