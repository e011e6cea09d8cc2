// The gradient of a position bias, as partial sums that are then added in a fixed order.
#pragma once

#include <stdexcept>

#include "common/problem.h"

namespace jaxknn {

// The workspace as [batch, heads, count, offsets]. Each part has one writer.
struct BiasParts {
  char* data = nullptr;
  int count = 0;
  int heads = 0;
  int offsets = 0;

  BiasParts() = default;

  // Shares `tasks` tasks for each batch entry evenly among as many parts as there is room for.
  BiasParts(const Problem& p, int offsets, int tasks)
      : data(p.workspace.data), heads(p.heads), offsets(offsets) {
    const int64_t room = p.workspace.bytes / p.batch.size / p.d_position_bias.entry_bytes;
    if (room == 0) throw std::invalid_argument("the workspace is too small");
    count = static_cast<int>(ceil_div<int64_t>(tasks, ceil_div<int64_t>(tasks, room)));
  }

  template <class Real>
  JAXKNN_PORTABLE Real* at(int entry, int head, int part) const {
    return reinterpret_cast<Real*>(data) +
           ((int64_t{entry} * heads + head) * count + part) * offsets;
  }
};

}  // namespace jaxknn
