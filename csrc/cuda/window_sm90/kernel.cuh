// Gives each warp of a block its role, and launches one kernel.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/window_sm90/pipeline_loader.cuh"
#include "cuda/window_sm90/consumer.cuh"
#include "cuda/window_sm90/consumer_loader.cuh"

namespace jaxknn::gpu {

template <class Kernel>
__global__ void __launch_bounds__((Kernel::kTeams + 1) * kTeamThreads, 1)
    tile_kernel(const __grid_constant__ Problem p, const __grid_constant__ Window window,
                const __grid_constant__ TilePlan plan) {
  constexpr int kLoaderRegisters = Kernel::kTeams == 2 ? 40 : 32;
  Memory<Kernel>().prepare(plan);
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  if (warp < 4) {
    give_up_registers<kLoaderRegisters>();
    if (warp == 0) {
      RingLoader<Kernel>(p, window, plan).run();
    } else if (warp <= Kernel::kTeams) {
      // There are only three such warps.
      load_for_teams<Kernel>(p, window, plan, warp - 1, Kernel::kTeams == 4 && warp == 3 ? 2 : 1);
    }
  } else {
    claim_registers<Kernel::kTeams == 2 ? 232 : Kernel::kTeams == 3 ? 160 : 112>();
    Team<Kernel>(p, plan, warp / 4 - 1).run();
  }
}

template <class Kernel>
constexpr TileNeeds needs_of() {
  return {Kernel::kSide, Kernel::kTeams, Kernel::kWidth, Memory<Kernel>::kSlots / 2};
}

template <class Kernel>
void launch_tiles(const Problem& p, const Window& window, Stream stream) {
  using M = Memory<Kernel>;
  const TilePlan plan = plan_tiles(p, window, needs_of<Kernel>(), Kernel::kOwnArrays, this_card());
  launch(tile_kernel<Kernel>, Grid(plan.blocks, 1, (Kernel::kTeams + 1) * kTeamThreads, M::kBytes),
         stream, p, window, plan);
}

}  // namespace jaxknn::gpu
