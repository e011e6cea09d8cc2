// The launches that make up a pass of table_sm80, for any build of its kernels.
#pragma once

#include <functional>

#include "cuda/device/grid.h"
#include "cuda/device/stream.h"
#include "cuda/table_sm80/plan.h"

namespace jaxknn::gpu {

struct ListKernel {
  int columns, row_bytes, registers;  // of a head-dim split
  bool has_dim_splits;
  std::function<void(const Grid&, const Problem&, const ListPlan&)> launch;
};

// Forward, by query and by key.
void launch_lists(const AttentionTask& task, const ListKernel (&kernels)[3],
                  const DeviceInfo& device, Stream stream);

}  // namespace jaxknn::gpu
