// Chooses the family of CUDA kernels for a call. Nothing here touches the device.
#pragma once

#include <functional>
#include <optional>

#include "geometry/geometry.h"
#include "search/search.h"

namespace jaxknn::gpu {

inline constexpr int kSm90MaxDim = 256;
inline constexpr int kSm90MaxDimForTwoSums = 128;  // wider rows leave registers for one
inline constexpr int kShortScoreBytes = 48;
inline constexpr int kCountingBlockKeys = 704;
inline constexpr int kMostBytesIn8ByteChunks = 64;

// The gathers have a layout for short 16-bit rows of a multiple of 8 bytes.
inline bool has_8_byte_chunks(const Problem& p) {
  return size_of(p.dtype) == 2 && p.alignment == 8 &&
         2 * larger(p.dim, p.value_dim) <= kMostBytesIn8ByteChunks;
}

// The bytes that rows are padded to a multiple of. The kernels take others one element at a time,
// which costs more than the copy.
inline int row_multiple(bool is_fused_window, int element_bytes, int64_t widest) {
  if (element_bytes == 8 || widest <= 8) return element_bytes;
  return element_bytes == 2 && 2 * widest <= kMostBytesIn8ByteChunks && !is_fused_window ? 8 : 16;
}

// `sm90_cost` is `Sm90::cost`. It is asked only about a window that those kernels could take.
Choice choose(const AttentionTask& task, const std::function<std::optional<double>()>& sm90_cost);
Choice choose(const Transposition& transposition);
Choice choose(const Search& search, int multiprocessors);

}  // namespace jaxknn::gpu
