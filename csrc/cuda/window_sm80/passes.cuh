// Chooses the width of the patch kernels for a problem, and launches those of a pass.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/mma/attention.cuh"
#include "cuda/window_sm80/assignment.cuh"

namespace jaxknn::gpu {

// The bound on threads is what limits the registers.
template <class Kernel, class T, int kDim, Build kBuild>
__global__ void __launch_bounds__(threads_for(Kernel::kRegisters), 1)
    patch_kernel(const __grid_constant__ Problem p, const __grid_constant__ Window window,
                 const __grid_constant__ PatchPlan plan) {
  constexpr Side kSide = Kernel::kSide;
  const DimSplit dim_split =
      kBuild == Build::kDimSplits ? DimSplit::one_of(plan) : DimSplit::whole();
  // Crews run fastest, and take turns: adjacent heads share lines of memory.
  int part = blockIdx.x;
  const int crew = plan.crews.divide(part);
  using At = WindowAssignment<T, kBuild>;
  int first_entry = 0;
  if (At::kMayHaveLabels) first_entry = part, part = plan.parts.divide(first_entry);
  const int* const frame = At::kPlain ? nullptr : window.frames.at<const int>(p.batch, first_entry);
  if (Kernel::kSumsBias && p.d_position_bias) StagedBias<kSide>::clear_sums(plan, dim_split);
  int64_t box = part;
#pragma unroll 1
  do {
    Site<kSide> site(window, plan, dim_split, frame, static_cast<int>(box));
    if (At::kMayHaveLabels && window.narrows)
      site.narrow(window, window.mask(kSide, p.batch, first_entry));
    // The other builds have no register to spare for it.
    KvTiles<T, kDim, kSide, Kernel::kPlain> halo(window, plan, site);
#pragma unroll 1
    for (int problem = crew; problem < plan.problems; problem += plan.crews.value()) {
      int entry = problem;
      const int head = plan.heads.divide(entry);
      const At at = {{p, plan, dim_split, first_entry + entry, head}, window, plan, part};
      if (Kernel::kSumsBias && p.d_position_bias && box == part) at.clear_bias_part();
      if (!site.empty()) Kernel::run(at, site, halo);
    }
  } while (Kernel::kSumsBias && (box += plan.parts.value()) < plan.boxes);
}

template <template <class, int, Build> class KernelOf, class T, int kDim, Build kBuild>
void launch_patches(const Problem& p, const Window& window, Stream stream) {
  using Kernel = KernelOf<T, kDim, kBuild>;
  const bool sums_bias = Kernel::kSumsBias && p.d_position_bias;
  const int fewest = kBuild == Build::kDimSplits ? 2 : 1;
  const int dim_splits = larger(ceil_div(larger(p.dim, p.value_dim), kDim), fewest);
  const PatchPlan plan = plan_patches(p, window,
                                      {Kernel::kSide, KvRow<T, kDim>::kBytes, Kernel::kRegisters,
                                       dim_splits, sums_bias, this_device()});
  const int64_t blocks = int64_t{plan.crews.value()} * plan.parts.value() * plan.entries;
  launch(patch_kernel<Kernel, T, kDim, kBuild>,
         Grid(blocks, 1, dim_splits * plan.warps * kWarpSize, dim_splits * plan.split_bytes),
         stream, p, window, plan);
  if (sums_bias) sum_bias_parts(p, plan.bias_parts, stream);
}

template <class T, int kDim, Build kBuild = Build::kAll>
void launch_patch_pass(Pass pass, const Problem& p, const Window& window, Stream stream) {
  // Where the matrix products take most of the time, a plain build would gain little.
  if constexpr (kBuild == Build::kAll && sizeof(T) == 2 && kDim <= 64) {
    const Options options = window.frames ? Options::kAll : p.options;
    if (options == Options::kNone && window.labels[0])
      return launch_patch_pass<T, kDim, Build::kLabels>(pass, p, window, stream);
    if (options == Options::kNone)
      return launch_patch_pass<T, kDim, Build::kNone>(pass, p, window, stream);
    if (options == Options::kBias && !window.labels[0])
      return launch_patch_pass<T, kDim, Build::kBias>(pass, p, window, stream);
  }
  if (pass == Pass::kForward)
    return launch_patches<PatchForward, T, kDim, kBuild>(p, window, stream);
  launch_patches<PatchBackwardByQuery, T, kDim, kBuild>(p, window, stream);
  if (p.d_key) launch_patches<PatchBackwardByKey, T, kDim, kBuild>(p, window, stream);
}

template <class T>
void run_patches(Pass pass, const Problem& p, const Window& window, Stream stream) {
  const int dim = larger(p.dim, p.value_dim);
  const auto launch_splits = launch_patch_pass<T, split_dim(sizeof(T)), Build::kDimSplits>;
  if (p.mods.apply())
    return (dim <= 64 ? launch_patch_pass<T, 64, Build::kMods> : launch_splits)(pass, p, window,
                                                                                stream);
  // In float32 the products take most of the time, so narrower builds pay.
  if constexpr (sizeof(T) == 4) {
    if (dim <= 16) return launch_patch_pass<T, 16>(pass, p, window, stream);
    if (32 < dim && dim <= 48) return launch_patch_pass<T, 48>(pass, p, window, stream);
    if (64 < dim && dim <= 80) return launch_patch_pass<T, 80>(pass, p, window, stream);
  }
  if (dim <= 32) return launch_patch_pass<T, 32>(pass, p, window, stream);
  if (dim <= 64) return launch_patch_pass<T, 64>(pass, p, window, stream);
  if (dim <= 96) return launch_patch_pass<T, 96>(pass, p, window, stream);
  if constexpr (sizeof(T) == 2) {
    if (dim <= 128) return launch_patch_pass<T, 128>(pass, p, window, stream);
  }
  launch_splits(pass, p, window, stream);
}

template void run_patches<JAXKNN_ELEMENT>(Pass, const Problem&, const Window&, Stream);

}  // namespace jaxknn::gpu
