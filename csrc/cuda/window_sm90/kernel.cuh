// Gives each warp of a block its role, and launches one kernel.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/window_sm90/consumer.cuh"
#include "cuda/window_sm90/consumer_loader.cuh"
#include "cuda/window_sm90/pipeline_loader.cuh"

namespace jaxknn::gpu {

template <class Kernel>
__global__ void __launch_bounds__((Kernel::kConsumers + 1) * kWarpgroupThreads, 1)
    tile_kernel(const __grid_constant__ Problem p, const __grid_constant__ Window window,
                const __grid_constant__ TilePlan plan) {
  constexpr int kLoaderRegisters = Kernel::kConsumers == 2 ? 40 : 32;
  Memory<Kernel>().prepare(plan);
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  if (warp < 4) {
    give_up_registers<kLoaderRegisters>();
    if (warp == 0) {
      PipelineLoader<Kernel>(p, window, plan).run();
    } else if (warp <= Kernel::kConsumers) {
      // There are only three such warps.
      load_for_consumers<Kernel>(p, window, plan, warp - 1,
                                 Kernel::kConsumers == 4 && warp == 3 ? 2 : 1);
    }
  } else {
    claim_registers<Kernel::kConsumers == 2 ? 232 : Kernel::kConsumers == 3 ? 160 : 112>();
    Consumer<Kernel>(p, plan, warp / 4 - 1).run();
  }
}

template <class Kernel>
constexpr TileNeeds needs_of() {
  return {Kernel::kSide, Kernel::kConsumers, Kernel::kWidth, Memory<Kernel>::kStages / 2};
}

template <class Kernel>
void launch_tiles(const Problem& p, const Window& window, Stream stream) {
  using M = Memory<Kernel>;
  const TilePlan plan =
      plan_tiles(p, window, needs_of<Kernel>(), Kernel::kOwnArrays, this_device());
  launch(tile_kernel<Kernel>,
         Grid(plan.blocks, 1, (Kernel::kConsumers + 1) * kWarpgroupThreads, M::kBytes), stream, p,
         window, plan);
}

}  // namespace jaxknn::gpu
