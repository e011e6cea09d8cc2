// A custom call in plain terms, free of XLA's headers.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/numeric.h"

namespace jaxknn {

using Shape = std::vector<int64_t>;

struct Buffer {
  DType dtype;
  Shape shape;
  void* data;
};

struct Call {
  std::string operation;
  std::string geometry;
  int batch_rank;                         // every buffer but the workspace has these leading axes
  std::map<std::string, Buffer> buffers;  // operands and results, by name
};

inline DType dtype_named(const std::string& name) {
  static const std::map<std::string, DType> dtypes = {{"float32", DType::kFloat32},
                                                      {"float64", DType::kFloat64},
                                                      {"float16", DType::kFloat16},
                                                      {"bfloat16", DType::kBFloat16},
                                                      {"int32", DType::kInt32}};
  return dtypes.at(name);
}

}  // namespace jaxknn
