// Fused attention over windows, large blocks and tiled tables on sm_90a, with TMA and `wgmma`. With
// P = softmax(scale Q K^T):
//
//   forward    O = P V
//   by query   dS = P (dO V^T - delta),  dQ = scale dS K,  delta = dO . O - d_logsumexp
//   by key     dK = scale dS^T Q,  dV = P^T dO
//
// The pass by query also forms P K and the row sums of the rounded dS, and corrects dQ and delta:
// see row_statistics.h.
//
// A *work tile* is a box of tokens on one side, for one batch entry and head. Each *consumer*
// warpgroup owns 64 of them. What they meet on the other side is cut into *tiles* of one shape. The
// consumers are stacked along the axis on which tiles advance last, so each needs one run of them.
//
//   warp 0      --TMA-->  pipeline stages: K, V, K, V, ...  -->  consumers: S, P, sums in registers
//   warps 1-3   --TMA-->  each consumer's own rows and params  ----^
//
// A tiled table's tile is the next tokens of a union. Warps 0-3 all gather those with `cp.async`,
// so a block takes just one work tile.
//
// Barriers are mbarriers in pairs. A loader waits for `empty`, starts its copies and arrives at
// `full`, whose phase ends when they land. A consumer waits for `full`, and arrives at `empty`
// after the last product that reads the memory. Every consumer does so for every stage, even one
// that it skips. A consumer's own pair turns once for each work tile, and is released after its
// last dot products. Where consumers take turns, each waits at its own barrier in `turns` and
// arrives at the next one's, once for every tile.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/window_sm90/consumer.cuh"
#include "cuda/window_sm90/consumer_loader.cuh"
#include "cuda/window_sm90/pipeline_loader.cuh"

namespace jaxknn::gpu {

template <class Kernel>
__global__ void __launch_bounds__((Kernel::kConsumers + 1) * kWarpgroupThreads, 1)
    tile_kernel(const __grid_constant__ Problem p, const __grid_constant__ Window window,
                const __grid_constant__ TilePlan plan,
                const __grid_constant__ typename Kernel::List list) {
  constexpr int kLoaderRegisters = Kernel::kConsumers == 2 ? 40 : 32;
  Memory<Kernel>().prepare(window, plan);
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  if (warp < 4) {
    give_up_registers<kLoaderRegisters>();
    if (0 < warp && warp <= Kernel::kConsumers) {
      // There are only three such warps.
      ConsumerLoader<Kernel>(p, window, plan, list)
          .run(warp - 1, Kernel::kConsumers == 4 && warp == 3 ? 2 : 1);
    }
    if (warp < Memory<Kernel>::kPipelineWarps) PipelineLoader<Kernel>(p, window, plan).run(list);
  } else {
    claim_registers<Kernel::kConsumers == 2 ? 232 : Kernel::kConsumers == 3 ? 160 : 112>();
    Consumer<Kernel>(p, plan, warp / 4 - 1).run();
  }
}

template <class Kernel>
constexpr TileNeeds needs_of() {
  return {Kernel::kSide,    Kernel::kConsumers,
          Kernel::kWidth,   Kernel::kDotsUseSecond && kSkipsSteps<Kernel::kWidth>,
          Kernel::kHasBias, Kernel::kCells};
}

template <class Kernel>
void launch_tiles(const Problem& p, const Window& window, Stream stream,
                  const typename Kernel::List& list) {
  using M = Memory<Kernel>;
  const auto make_plan = M::kIsWindow ? plan_tiles : plan_listed_tiles;
  const TilePlan plan = make_plan(p, window, needs_of<Kernel>(), Kernel::kOwnArrays, this_device());
  launch(tile_kernel<Kernel>,
         Grid(M::kGathers ? plan.work_tiles : plan.blocks, 1,
              (Kernel::kConsumers + 1) * kWarpgroupThreads, M::kBytes),
         stream, p, window, plan, list);
  if (Kernel::kCells > 0) sum_bias_parts(p, plan.bias_parts, stream);
}

}  // namespace jaxknn::gpu
