// The launches that make up a pass of table_sm80, for any build of its kernels.
#pragma once

#include <functional>
#include <optional>

#include "cuda/device/grid.h"
#include "cuda/device/stream.h"
#include "cuda/table_sm80/plan.h"

namespace jaxknn::gpu {

struct ListKernel {
  int columns, row_bytes, registers;  // of a head-dim split
  bool has_dim_splits;
  std::function<void(const Grid&, const Problem&, const ListPlan&)> launch;
};

struct ListKernels {
  ListKernel forward, by_query, by_key;
  std::optional<ListKernel> by_query_in_splits;  // only for plain problems
};

void launch_lists(const AttentionTask& task, const ListKernels& kernels, const DeviceInfo& device,
                  Stream stream);

}  // namespace jaxknn::gpu
