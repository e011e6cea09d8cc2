// The gradient of a position bias, as partial sums that are then added in a fixed order.
#pragma once

#include "common/problem.h"

namespace jaxknn {

// The workspace as [batch, heads, count, offsets]. Each part has one writer.
struct BiasParts {
  char* data = nullptr;
  int count = 0;
  int heads = 0;
  int offsets = 0;

  BiasParts() = default;

  // They take no more memory than the query, but there is one at least.
  static int64_t most(const Problem& p, int64_t offsets) {
    const int64_t part = offsets * size_of(real_of(p.dtype)), row = p.dim * size_of(p.dtype);
    return larger<int64_t>(p.queries * row / larger(part, 8 * row), 1);
  }
  static int64_t bytes(const Problem& p, int64_t offsets) {
    return most(p, offsets) * p.batch.size * p.heads * offsets * size_of(real_of(p.dtype));
  }

  // Shares `tasks` tasks for each batch entry evenly among as many parts as there is room for.
  BiasParts(const Problem& p, int offsets, int tasks)
      : data(p.workspace.data), heads(p.heads), offsets(offsets) {
    const int64_t room = most(p, offsets);
    count = static_cast<int>(ceil_div<int64_t>(tasks, ceil_div<int64_t>(tasks, room)));
  }

  template <class Real>
  JAXKNN_PORTABLE Real* at(int entry, int head, int part) const {
    return reinterpret_cast<Real*>(data) +
           ((int64_t{entry} * heads + head) * count + part) * offsets;
  }
};

}  // namespace jaxknn
