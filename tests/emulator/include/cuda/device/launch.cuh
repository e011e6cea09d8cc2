// Stands in for csrc/cuda/device/launch.cuh.
#pragma once

#include <cstdlib>

#include "cuda/device/stream.h"
#include "fibers.h"

#define JAXKNN_REGISTERS(count)

namespace jaxknn::gpu {

inline bool is_hopper() { return std::getenv("EMULATE_HOPPER"); }

// Small, so that small tests take the paths of problems that fill a device.
inline DeviceInfo this_device() { return {2, (is_hopper() ? 227 : 99) * 1024, 2048}; }

template <class Kernel>
bool runs_here(Kernel) {
  return is_hopper();
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), const Grid& grid, Stream, const Arguments&... arguments) {
  if (grid.shared_bytes > this_device().shared_bytes) emulator::fail("too much shared memory");
  if (!grid.empty()) emulator::run_grid(grid, [&] { kernel(arguments...); });
}

}  // namespace jaxknn::gpu
