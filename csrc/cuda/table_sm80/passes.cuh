// Chooses the build of table_sm80's kernels for a problem.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/table_sm80/kernel.cuh"
#include "cuda/table_sm80/launches.h"

namespace jaxknn::gpu {

template <template <class, int, Build> class KernelOf, class T, int kDim, Build kBuild,
          bool kListSplits = false>
ListKernel list_kernel_of(Stream stream) {
  using Kernel = KernelOf<T, kDim, kBuild>;
  return {kDim, KvRow<T, kDim>::kBytes, Kernel::kRegisters,
          kBuild == Build::kDimSplits || kListSplits,
          [stream](const Grid& grid, const Problem& p, const ListPlan& plan) {
            launch(list_kernel<Kernel, T, kDim, kBuild, kListSplits>, grid, stream, p, plan);
          }};
}

template <class T, int kDim, Build kBuild = Build::kAll>
void launch_list_pass(const AttentionTask& task, Stream stream) {
  if constexpr (kBuild == Build::kAll && sizeof(T) == 2) {
    if (task.problem.options == Options::kNone)
      return launch_list_pass<T, kDim, Build::kNone>(task, stream);
  }
  ListKernels kernels = {list_kernel_of<PatchForward, T, kDim, kBuild>(stream),
                         list_kernel_of<PatchBackwardByQuery, T, kDim, kBuild>(stream),
                         list_kernel_of<PatchBackwardByKey, T, kDim, kBuild>(stream),
                         {}};
  if constexpr (kBuild == Build::kNone)
    kernels.by_query_in_splits =
        list_kernel_of<PatchBackwardByQuery, T, kDim, kBuild, true>(stream);
  launch_lists(task, kernels, this_device(), stream);
}

template <class T>
void run_lists(const AttentionTask& task, Stream stream) {
  constexpr int kMost = kListedRowBytes / sizeof(T);
  const Problem& p = task.problem;
  const int dim = larger(p.dim, p.value_dim);
  if (dim > kMost || p.mods.apply())
    return launch_list_pass<T, kMost, Build::kDimSplits>(task, stream);
  if (dim <= 32) return launch_list_pass<T, 32>(task, stream);
  if (dim <= 64) return launch_list_pass<T, 64>(task, stream);
  launch_list_pass<T, kMost>(task, stream);
}

template void run_lists<JAXKNN_ELEMENT>(const AttentionTask&, Stream);

}  // namespace jaxknn::gpu
