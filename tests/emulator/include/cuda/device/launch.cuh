// Stands in for csrc/cuda/device/launch.cuh.
#pragma once

#include "cuda/backend.h"
#include "fibers.h"

#define JAXKNN_REGISTERS(count)

namespace jaxknn::gpu {

// Small, so that small tests take the paths of problems that fill a card.
inline Card this_card() { return {2, 99 * 1024}; }

template <class... Arguments>
void launch(void (*kernel)(Arguments...), const Grid& grid, Stream, const Arguments&... arguments) {
  if (grid.shared_bytes > this_card().shared_bytes) emulator::fail("too much shared memory");
  if (!grid.empty()) emulator::run_grid(grid, [&] { kernel(arguments...); });
}

}  // namespace jaxknn::gpu
