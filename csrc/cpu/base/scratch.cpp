#include "cpu/base/scratch.h"

#include <tuple>
#include <vector>

#include "cpu/tuning.h"

namespace pdconv::cpu {
namespace {

thread_local std::vector<std::pair<Buffer<char>, Index>> spare_buffers;

}  // namespace

Scratch::Scratch() {
  if (spare_buffers.empty()) return;
  std::tie(buffer_, capacity_) = std::move(spare_buffers.back());
  spare_buffers.pop_back();
}

Scratch::~Scratch() {
#ifndef __SANITIZE_ADDRESS__
  if (capacity_ <= tuning::kMostScratchBytesKept)
    spare_buffers.emplace_back(std::move(buffer_), capacity_);
#endif
}

void* Scratch::bytes(Index count) {
  if (count > capacity_) {
    buffer_ = Buffer<char>(count);
    capacity_ = count;
  }
  return buffer_.data();
}

}  // namespace pdconv::cpu
