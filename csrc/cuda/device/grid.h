#pragma once

#include <cstdint>
#include <stdexcept>

namespace jaxknn::gpu {

inline constexpr int kWarpSize = 32;

// The shape of a launch, within the limits of every supported card.
struct Grid {
  static constexpr int kMaxSharedBytes = 99 * 1024;

  Grid(int64_t x, int64_t y, int threads, int shared_bytes = 0)
      : x(static_cast<unsigned>(x)),
        y(static_cast<unsigned>(y)),
        threads(threads),
        shared_bytes(shared_bytes) {
    if (x > INT32_MAX || y > 65535 || threads > 1024 || shared_bytes > kMaxSharedBytes) {
      throw std::length_error("the problem is too large for one launch");
    }
  }

  bool empty() const { return x == 0 || y == 0; }

  unsigned x, y;
  int threads, shared_bytes;
};

}  // namespace jaxknn::gpu
