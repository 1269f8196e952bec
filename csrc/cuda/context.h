// Where a GPU entry point runs. It includes no CUDA header, so that the bindings need none.
#pragma once

#include <cstddef>
#include <functional>

#include "view.h"

namespace pdconv::cuda {

struct Context {
  int device = 0;
  int multiprocessors = 1;
  size_t shared_bytes = 0;  // the most that a block may ask for
  void* stream = nullptr;
  std::function<void*(size_t bytes)> allocate;

  // Uninitialised device memory for the launches of this call. It comes from PyTorch's allocator,
  // which knows about streams and graph capture.
  template <class T>
  T* scratch(Index count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

}  // namespace pdconv::cuda
