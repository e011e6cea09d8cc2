#include "fibers.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;

enum class State { kDone, kAtWarp, kAtBarrier, kWaiting };

// swapcontext makes a system call each time, so it only starts a fiber.
using Resume = void* [5];

struct Fiber {
  Resume resume;
  State state;
  const char* instruction;
  int exchanges;
  const std::function<bool()>* awaited;
};

std::deque<Fiber> fibers;
Resume scheduler;
const std::function<void()>* kernel;
char* shared;
// Two sets, since a lane may reach its next exchange before the others have read this one.
Exchange exchanges[2];

__attribute__((noinline)) void jump(Resume to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void switch_to(Resume from, Resume to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void yield(State state) {
  fibers[threadIdx.x].state = state;
  switch_to(fibers[threadIdx.x].resume, scheduler);
}

void fiber_main() {
  for (;;) {
    yield(State::kDone);
    (*kernel)();
  }
}

__attribute__((noinline)) void add_fiber() {
  threadIdx.x = fibers.size();
  fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

// Runs a warp as far as it can go alone, so that a missing barrier shows.
void run_warp(int warp, bool backwards, bool starting) {
  Fiber* first = &fibers[warp * 32];
  do {
    for (int i = 0; i < 32; ++i) {
      threadIdx.x = warp * 32 + (backwards ? 31 - i : i);
      Fiber& fiber = fibers[threadIdx.x];
      if (starting) fiber.exchanges = 0;
      if (starting || fiber.state != State::kDone) switch_to(scheduler, fiber.resume);
    }
    starting = false;
    for (int lane = 1; lane < 32; ++lane) {
      const Fiber& fiber = fibers[warp * 32 + lane];
      const bool at_warp = fiber.state == State::kAtWarp;
      if (at_warp != (first->state == State::kAtWarp) ||
          (at_warp && std::strcmp(fiber.instruction, first->instruction) != 0)) {
        fail("only some lanes reached a warp instruction");
      }
    }
  } while (first->state == State::kAtWarp);
}

void run_block(int threads, bool backwards) {
  const int warps = threads / 32;
  for (bool starting = true;; starting = false) {
    for (int i = 0; i < warps; ++i) run_warp(backwards ? warps - 1 - i : i, backwards, starting);
    for (bool waits = true, moved; waits;) {
      waits = moved = false;
      for (int i = 0; i < warps; ++i) {
        const int warp = backwards ? warps - 1 - i : i;
        if (fibers[warp * 32].state != State::kWaiting) continue;
        waits = true;
        if ((*fibers[warp * 32].awaited)()) run_warp(warp, backwards, false), moved = true;
      }
      if (waits && !moved) fail("a deadlock");
    }
    int done = 0;
    for (int i = 0; i < threads; ++i) done += fibers[i].state == State::kDone;
    if (done == threads) return;
    if (done > 0) fail("only some threads reached a barrier");
  }
}

}  // namespace

void fail(const char* fault) {
  std::fprintf(stderr, "%s, in block (%u, %u)\n", fault, blockIdx.x, blockIdx.y);
  std::_Exit(1);
}

void run_grid(const jaxknn::gpu::Grid& grid, const std::function<void()>& body) {
  if (grid.threads <= 0 || grid.threads % 32 != 0) fail("a block must be whole warps");
  while (fibers.size() < static_cast<size_t>(grid.threads)) add_fiber();
  kernel = &body;
  blockDim = {static_cast<unsigned>(grid.threads), 1};
  gridDim = {grid.x, grid.y};
  // An allocation of the exact size lies between the sanitizer's guard zones.
  std::vector<char> memory(grid.shared_bytes);
  shared = memory.data();
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      memory.assign(memory.size(), '\xff');  // NaN in every float type
      // Both orders occur, so that no result can depend on either.
      run_block(grid.threads, blockIdx.x % 2);
    }
  }
}

void block_barrier() { yield(State::kAtBarrier); }

void wait_until(const std::function<bool()>& holds) {
  fibers[threadIdx.x].awaited = &holds;
  if (!holds()) yield(State::kWaiting);
}

char* shared_memory() { return shared; }

const Exchange& exchange(const char* name, const void* value, int bytes) {
  Fiber& fiber = fibers[threadIdx.x];
  Exchange& values = exchanges[fiber.exchanges++ % 2];
  std::memcpy(values[threadIdx.x % 32].data(), value, bytes);
  fiber.instruction = name;
  yield(State::kAtWarp);
  return values;
}

}  // namespace emulator
