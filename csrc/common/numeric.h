// Element types, and the type that each one's sums run in.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "common/portable.h"

namespace jaxknn {

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16, kInt32 };

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class Real>
inline constexpr Real kMinusInfinity = -static_cast<Real>(INFINITY);

// A running maximum starts here and not at -inf, so that `logit - maximum` is never inf - inf.
template <class Real>
inline constexpr Real kLowest = static_cast<Real>(sizeof(Real) == 8 ? -DBL_MAX : -FLT_MAX);

inline constexpr float kLog2E = 1.4426950408889634f;

// A static number, ready in both precisions.
class Setting {
 public:
  Setting() = default;
  JAXKNN_PORTABLE explicit Setting(double value)
      : wide_(value), narrow_(static_cast<float>(value)) {}

  template <class Real>
  JAXKNN_PORTABLE Real as() const {
    return sizeof(Real) == 8 ? static_cast<Real>(wide_) : static_cast<Real>(narrow_);
  }

 private:
  double wide_ = 0;
  float narrow_ = 0;
};

inline DType real_of(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

inline int size_of(DType dtype) {
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) return 2;
  return dtype == DType::kFloat64 ? 8 : 4;
}

// Calls `body` with a value of the C++ type that a floating `dtype` stands for.
template <class Body>
void with_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat64) return body(double{});
  if (dtype == DType::kFloat16) return body(Float16{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  throw std::invalid_argument("features must have a floating dtype");
}

}  // namespace jaxknn
