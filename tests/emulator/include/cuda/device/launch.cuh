// Stands in for csrc/cuda/device/launch.cuh.
#pragma once

#include "cuda/backend.h"
#include "fibers.h"

namespace jaxknn::gpu {

// Few, so that small tests take the paths of problems that fill a card.
inline int multiprocessor_count() { return 2; }

template <class... Arguments>
void launch(void (*kernel)(Arguments...), const Grid& grid, Stream, const Arguments&... arguments) {
  if (!grid.empty()) emulator::run_grid(grid, [&] { kernel(arguments...); });
}

}  // namespace jaxknn::gpu
