// Shares work among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <vector>

#include "cpu/base/buffer.h"
#include "cpu/tuning.h"

namespace pdconv::cpu {

// How many of `threads` are worth waking for about `cycles` of work.
inline int useful_threads(int threads, double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / tuning::kCyclesToWakeAThread, 1, threads));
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
