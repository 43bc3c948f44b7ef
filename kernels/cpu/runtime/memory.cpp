#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace samebit {
namespace {

constexpr Index kCacheLine = 64, kHugePage = 2 << 20;

// The address sanitizer guards only what comes from malloc, one exact allocation at a time.
#ifdef SAMEBIT_SANITIZE
constexpr bool kGuarded = true;
#else
constexpr bool kGuarded = false;
#endif

}  // namespace

Memory allocate(Index bytes, bool huge_pages) {
  if (bytes < (kGuarded ? 1 << 28 : 1 << 16)) {
    void* data = nullptr;
    if (posix_memalign(&data, kCacheLine, std::max<Index>(bytes, 1)) != 0) throw std::bad_alloc();
    return Memory(static_cast<char*>(std::memset(data, 0, bytes)), std::free);
  }
  huge_pages = huge_pages && bytes >= kHugePage;
  const Index mapped = bytes + (huge_pages ? kHugePage : 0);
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  char* data = static_cast<char*>(start);
  if (huge_pages) data += -reinterpret_cast<std::uintptr_t>(start) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  return Memory(data, [start, mapped](char*) { munmap(start, mapped); });
}

Memory Arena::allocate(Index bytes) {
  constexpr Index kChunk = 64 << 20;
  if (kGuarded || bytes > kChunk / 2) return samebit::allocate(bytes, true);
  if (!chunk_ || used_ + bytes > size_) {
    // A tiny model gets by with a first chunk of small pages.
    const Index size = chunk_ || bytes >= kHugePage / 2 ? kChunk : kHugePage / 2;
    chunk_ = samebit::allocate(size, true);
    size_ = size, used_ = 0;
  }
  const Memory part(chunk_, chunk_.get() + used_);
  used_ += round_up(bytes, kCacheLine);
  return part;
}

char* Scratch::reserve(Index bytes) {
  if (!memory_ || bytes > size_) {
    const Index size = kGuarded ? bytes : round_up(bytes, kHugePage / 8);
    memory_ = allocate(size, true);
    size_ = size;
  }
  return data();
}

}  // namespace samebit
