// Runs a CUDA block on one CPU thread, with a fiber for each CUDA thread.
#pragma once

#include <array>
#include <cstring>
#include <functional>

#include "cuda/device/grid.h"

#define __global__ static
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct Dim3 {
  unsigned x, y;
};
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline constexpr int kMaxExchangeBytes = 48;
using Exchange = std::array<std::array<char, kMaxExchangeBytes>, 32>;

[[noreturn]] void fail(const char* fault);
void run_grid(const jaxknn::gpu::Grid& grid, const std::function<void()>& kernel);
void block_barrier();
// Lets the other warps run until a condition holds. All lanes of a warp must agree on it.
void wait_until(const std::function<bool()>& holds);
char* shared_memory();

// Waits for the whole warp at the instruction `name`, and gives what each lane brought.
const Exchange& exchange(const char* name, const void* value, int bytes);

template <class T>
std::array<T, 32> from_all_lanes(const char* name, const T& value) {
  static_assert(sizeof(T) <= kMaxExchangeBytes);
  const Exchange& bytes = exchange(name, &value, sizeof(T));
  std::array<T, 32> values;
  for (int lane = 0; lane < 32; ++lane) std::memcpy(&values[lane], bytes[lane].data(), sizeof(T));
  return values;
}

}  // namespace emulator
