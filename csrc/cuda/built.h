// Which kernel families and element types this build has: see cmake/Kernels.cmake.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "common/numeric.h"

namespace jaxknn::gpu {

// A family's source file for a type. The search has one for all types, which is `void`.
template <class T>
inline constexpr std::string_view kFileOf = std::is_same_v<T, float>      ? "float32"
                                            : std::is_same_v<T, double>   ? "float64"
                                            : std::is_same_v<T, Float16>  ? "float16"
                                            : std::is_same_v<T, BFloat16> ? "bfloat16"
                                                                          : "search";

template <class T = void>
constexpr bool is_built(std::string_view family) {
  constexpr std::string_view kFiles[] = {JAXKNN_KERNEL_FILES};
  for (const std::string_view file : kFiles) {
    const size_t slash = file.find('/');
    if (file.substr(0, slash) == family && file.substr(slash + 1) == kFileOf<T>) return true;
  }
  return false;
}

template <class T = void>
std::runtime_error left_out(const std::string& family) {
  return std::runtime_error("this build left out the CUDA kernels " + family + "/" +
                            std::string(kFileOf<T>) + ". Build again without JAXKNN_KERNELS");
}

}  // namespace jaxknn::gpu
