// The library sorts. The emulator in tests/ has its own definitions.
#pragma once

#include <cstdint>

#include "common/portable.h"
#include "cuda/device/stream.h"

namespace jaxknn::gpu {

// The arrays of a stable radix sort, which moves its items back and forth between two of each.
struct Sort {
  uint32_t* keys[2];
  int* values[2];
  int count;
  int key_bits;
  char* scratch;
  int64_t scratch_bytes;

  // Three of the four arrays, and a bound on CUB's histograms, since CUB sizes them only on a
  // device.
  static int64_t workspace_bytes(int64_t items) { return 4 * (3 * items + items / 4 + 4096); }

  // The index of the arrays that will hold the result; the input goes into those at 0.
  int result() const { return ceil_div(key_bits, 8) % 2; }

  void run(Stream stream) const;
};

}  // namespace jaxknn::gpu
