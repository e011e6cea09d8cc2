// What Hopper's TMA unit needs to know about an array of 16-bit numbers.
#pragma once

#include <cstdint>

namespace jaxknn::gpu {

inline constexpr int kMapAxes = 5;

// The axes run from the innermost. A box lands densely in shared memory, swizzled by its rows,
// which have 128 bytes.
struct MapShape {
  static constexpr int kMaxStep = 8, kMaxSpan = 256, kRowElements = 64;

  void* data;
  uint64_t lengths[kMapAxes];
  uint64_t byte_strides[kMapAxes];
  uint32_t spans[kMapAxes];  // of a box, which takes every `steps`th element of them
  uint32_t steps[kMapAxes];
};

struct alignas(128) TensorMap {
  char opaque[128];
};

TensorMap make_tensor_map(const MapShape& shape);

}  // namespace jaxknn::gpu
