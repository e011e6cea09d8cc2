// A custom call in plain terms, free of XLA's headers.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/numeric.h"

namespace jaxknn {

struct Buffer {
  DType dtype;
  std::vector<int64_t> shape;
  void* data;
};

struct Call {
  std::string operation;
  std::string geometry;
  int batch_rank;                         // every buffer but the workspace has these leading axes
  std::map<std::string, Buffer> buffers;  // operands and results, by name
};

}  // namespace jaxknn
