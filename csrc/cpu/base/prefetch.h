// Fetches the next tile from memory while this one is computed. The processor's own prefetchers
// cannot: they see no stream in a tile's order, and nothing at all while it is in cache.
#pragma once

#include <initializer_list>

#include "cpu/base/box.h"
#include "cpu/base/buffer.h"

namespace pdconv::cpu {

// Whether a tensor is too large to be in cache already.
bool worth_prefetching(const View& view);

// One for each thread, for as long as it works through its tiles. It changes no result.
class Prefetcher {
 public:
  // It stays idle unless `input` is worth prefetching.
  explicit Prefetcher(const View& input);
  ~Prefetcher();
  Prefetcher(const Prefetcher&) = delete;

  // The calling thread's, or null.
  static Prefetcher* current();

  struct Request {
    const View& view;
    Box box;
  };

  // Drops what is left, and spreads these boxes over as much work as the last tile took.
  void plan(std::initializer_list<Request> requests);

  // The arithmetic reports its progress here, in vector multiplications.
  void advance(Index work) {
    work_ += work;
    credit_ += work * rate_;
    Index lines = credit_ >> kRateBits;
    credit_ -= lines << kRateBits;
    while (lines > 0 && (next_ < end_ || next_run())) {
      const Index count = std::min(lines, ceil_div(end_ - next_, kCacheLine));
#pragma GCC unroll 4
      for (Index i = 0; i < count; ++i)
        __builtin_prefetch(reinterpret_cast<void*>(next_ + i * kCacheLine), 0, 2);
      next_ += count * kCacheLine;
      lines -= count;
    }
  }

 private:
  static constexpr int kRateBits = 16;
  static constexpr int kMostStreams = 5;

  // Runs of bytes at the points of a lattice.
  struct Stream {
    Index start, bytes;
    int axes;
    Index counts[4], strides[4], place[4];
  };

  bool next_run();

  bool active_;
  Stream streams_[kMostStreams];
  int count_ = 0;
  int stream_ = 0;
  Index next_ = 0;
  Index end_ = 0;
  Index work_ = 0;
  Index rate_ = 0;
  Index credit_ = 0;
};

}  // namespace pdconv::cpu
