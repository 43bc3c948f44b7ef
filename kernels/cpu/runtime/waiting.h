// How threads and ranks wait for one another.
#pragma once

#include <chrono>
#include <thread>

namespace samebit {

// First spins, then offers its core to others, then calls `sleep`. It stays awake for about as long
// as Python needs between two steps.
template <class Condition, class Sleep>
void wait_while(Condition condition, Sleep sleep) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kSpinTime(20), kAwakeTime(500);
  for (const auto began = Clock::now(); condition();) {
    const auto waited = Clock::now() - began;
    if (waited < kSpinTime) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#else
      asm volatile("yield");
#endif
    } else if (waited < kAwakeTime) {
      std::this_thread::yield();
    } else {
      sleep();
    }
  }
}

}  // namespace samebit
