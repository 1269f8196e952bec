// Aligned memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/base/simd.h"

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

// A row length of whole vectors for `count` elements, which walks through all the cache's sets.
template <class R>
constexpr Index pitch_for(Index count) {
  const Index pitch = round_up(count, kLanes<R>);
  return pitch * sizeof(R) % 512 == 0 ? pitch + 64 / sizeof(R) : pitch;
}

}  // namespace pdconv::cpu
