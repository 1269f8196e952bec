// Runs a grid on one host thread: block after block, with a fiber for each of a block's threads.
//
// A warp runs ahead until a barrier stops it, and odd blocks take their warps in reverse, so a
// missing barrier shows as a wrong result. Dynamic shared memory starts as NaN.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

// If set, it is told of each launch, which then does not run.
extern "C" [[gnu::visibility("default")]] void (*launch_observer)(unsigned blocks);
void (*launch_observer)(unsigned);

namespace host {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 * 1024, kDefaultSharedBytes = 48 * 1024;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  void* registers[5];
  std::unique_ptr<char[]> stack;
  State state;
  uint64_t offer, published;
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
int current;
const std::function<void()>* body;
void* shared_memory;
std::map<void*, size_t> allowed_shared;
std::mutex device;

// Unlike swapcontext, these make no system call.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_to(void** to, void** from) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause(State state) {
  fibers[current].state = state;
  switch_to(scheduler, fibers[current].registers);
}

void serve() {
  for (;;) {
    (*body)();
    pause(State::kDone);
  }
}

[[gnu::noipa]] void start(Fiber& fiber) {
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Runs the threads until each is done or at a barrier. Fails if only some reach a shuffle.
bool run_warp(int first, int end) {
  for (;;) {
    int shuffling = 0, at_barrier = 0;
    for (current = first; current < end; ++current) {
      Fiber& fiber = fibers[current];
      if (fiber.state == State::kDone) continue;
      threadIdx = dim3(current % blockDim.x, current / blockDim.x % blockDim.y,
                       current / (blockDim.x * blockDim.y));
      fiber.stack ? switch_to(fiber.registers, scheduler) : start(fiber);
      shuffling += fiber.state == State::kAtShuffle;
      at_barrier += fiber.state == State::kAtBarrier;
    }
    if (!shuffling || at_barrier) return !shuffling;
    for (int i = first; i < end; ++i) fibers[i].published = fibers[i].offer;
  }
}

bool run_block(int threads) {
  const int warps = (threads + kWarp - 1) / kWarp;
  const auto running = [](const Fiber& fiber) { return fiber.state != State::kDone; };
  for (int i = 0; i < threads; ++i) fibers[i].state = State::kReady;
  while (std::any_of(fibers, fibers + threads, running)) {
    for (int i = 0; i < warps; ++i) {
      const int first = (blockIdx.x % 2 ? warps - 1 - i : i) * kWarp;
      if (!run_warp(first, std::min(first + kWarp, threads))) return false;
    }
  }
  return true;
}

}  // namespace

void allow_shared(void* kernel, size_t bytes) {
  const std::lock_guard<std::mutex> lock(device);
  allowed_shared[kernel] = bytes;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel,
                     const std::function<void()>& thread) {
  const std::lock_guard<std::mutex> lock(device);
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  if (!gridDim.x || !threads || threads > kMaxThreads || blockDim.z > 64 ||
      config.dynamicSmemBytes > std::max(allowed_shared[kernel], kDefaultSharedBytes)) {
    return cudaErrorInvalidConfiguration;
  }
  if (launch_observer) {
    launch_observer(gridDim.x);
    return cudaSuccess;
  }
  body = &thread;
  for (blockIdx = dim3(0, 0, 0); blockIdx.x < gridDim.x; ++blockIdx.x) {
    std::vector<unsigned char> shared(config.dynamicSmemBytes, 0xff);
    shared_memory = shared.data();
    if (!run_block(threads)) {
      for (Fiber& fiber : fibers) fiber.stack.reset();
      return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

int lane() { return current % kWarp; }

uint64_t exchange(uint64_t offer, int source) {
  fibers[current].offer = offer;
  pause(State::kAtShuffle);
  return fibers[current - lane() + source].published;
}

}  // namespace host

void* dynamic_shared() { return host::shared_memory; }
void __syncthreads() { host::pause(host::State::kAtBarrier); }
