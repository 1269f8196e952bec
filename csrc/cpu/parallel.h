// Threads and their scratch memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#include "view.h"

namespace pdconv::cpu {

constexpr Index kCacheLine = 64;

// Uninitialised memory that starts on a cache line. A line of slack follows it, so a whole vector
// may be read from any element.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index count = 0) {
    if (count == 0) return;
    memory_.reset(std::malloc(count * sizeof(T) + 2 * kCacheLine));
    if (!memory_) throw std::bad_alloc();
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<Index>(memory_.get()), kCacheLine));
  }

  static Buffer zeros(Index count) {
    Buffer buffer(count);
    std::fill_n(buffer.data_, count, T{});
    return buffer;
  }

  T* data() const { return data_; }
  T& operator[](Index i) const { return data_[i]; }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<void, Free> memory_;
  T* data_ = nullptr;
};

// How many of `threads` are worth waking for about `cycles` of work.
inline int useful_threads(int threads, double cycles) {
  constexpr double kCyclesToWakeAThread = 12000;
  return static_cast<int>(std::clamp<double>(cycles / kCyclesToWakeAThread, 1, threads));
}

// Calls `body(part, begin, end)` for `parts` even shares of `items`. The shares do not depend on
// how many threads OpenMP grants, so sums that are kept by part repeat bit for bit.
template <class Body>
void parallel_parts(int parts, Index items, Body&& body) {
  if (parts == 1) return body(0, Index{0}, items);
  std::exception_ptr failure;
#pragma omp parallel for num_threads(parts) schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
    try {
      body(part, items * part / parts, items * (part + 1) / parts);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls `body(take)` on each part's thread. `take(item)` claims the next item of that part's share,
// then of the others', until it returns false. It suits work whose results need no adding up.
template <class Body>
void parallel_claims(int parts, Index items, Body&& body) {
  struct alignas(kCacheLine) Share {
    std::atomic<Index> next;
    Index end;
  };
  std::vector<Share> shares(parts);
  for (int part = 0; part < parts; ++part) {
    shares[part].next = items * part / parts;
    shares[part].end = items * (part + 1) / parts;
  }
  parallel_parts(parts, parts, [&](int part, Index, Index) {
    int emptied = 0;
    body([&](Index& item) {
      for (; emptied < parts; ++emptied) {
        Share& share = shares[(part + emptied) % parts];
        item = share.next.fetch_add(1, std::memory_order_relaxed);
        if (item < share.end) return true;
      }
      return false;
    });
  });
}

}  // namespace pdconv::cpu
