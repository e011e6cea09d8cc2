#pragma once

#include <cstdint>
#include <stdexcept>

namespace jaxknn::gpu {

inline constexpr int kWarpSize = 32;

// The bound on a block's threads that limits each to so many registers.
constexpr int threads_for(int registers) { return 65536 / registers / 128 * 128; }

struct DeviceInfo {
  int multiprocessors;
  int shared_bytes;  // the most for one block; a multiprocessor has a kilobyte more
  int l2_bytes;
};

// The shape of a launch.
struct Grid {
  static constexpr int kMaxY = 65535;

  Grid(int64_t x, int64_t y, int threads, int shared_bytes = 0)
      : x(static_cast<unsigned>(x)),
        y(static_cast<unsigned>(y)),
        threads(threads),
        shared_bytes(shared_bytes) {
    if (x > INT32_MAX || y > kMaxY || threads > 1024) {
      throw std::length_error("the problem is too large for one launch");
    }
  }

  bool empty() const { return x == 0 || y == 0; }

  unsigned x, y;
  int threads, shared_bytes;
};

}  // namespace jaxknn::gpu
