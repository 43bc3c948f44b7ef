// Zeroed memory that costs nothing until it is written.
#pragma once

#include <memory>

#include "checks.h"

namespace samebit {

using Memory = std::shared_ptr<char>;

// Aligned to a cache line at least. Huge pages spare the TLB, but fill 2 MiB at a time.
Memory allocate(Index bytes, bool huge_pages);

// Lays matrices end to end, so that small ones share huge pages.
class Arena {
 public:
  Memory allocate(Index bytes);

 private:
  Memory chunk_;
  Index used_ = 0, size_ = 0;
};

// Memory whose contents do not outlast a program.
class Scratch {
 public:
  char* reserve(Index bytes);
  char* data() const { return memory_.get(); }

 private:
  Memory memory_;
  Index size_ = 0;
};

}  // namespace samebit
