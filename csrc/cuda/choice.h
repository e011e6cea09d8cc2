// Chooses the family of CUDA kernels for a call. Nothing here touches the device.
#pragma once

#include <functional>
#include <optional>

#include "cuda/table_sm80/partials.h"
#include "geometry/geometry.h"
#include "search/search.h"

namespace jaxknn::gpu {

inline constexpr int kSm90MaxDim = 256;
inline constexpr int kSm90MaxDimForTwoSums = 128;  // wider rows leave registers for one
inline constexpr int kShortScoreBytes = 48;
inline constexpr int kMostBytesIn8ByteChunks = 64;

// The gathers have a layout for short 16-bit rows of a multiple of 8 bytes.
inline bool has_8_byte_chunks(const Problem& p) {
  return size_of(p.dtype) == 2 && p.alignment == 8 &&
         2 * larger(p.dim, p.value_dim) <= kMostBytesIn8ByteChunks;
}

// The bytes that rows are padded to a multiple of. The kernels take others one element at a time,
// which costs more than the copy.
inline int row_multiple(bool on_tensor_cores, int element_bytes, int64_t widest) {
  if (element_bytes == 8 || widest <= 8) return element_bytes;
  return element_bytes == 2 && 2 * widest <= kMostBytesIn8ByteChunks && !on_tensor_cores ? 8 : 16;
}

// Whether a call's queries share keys, in tiles, blocks or groups of heads.
inline bool shares_keys(const AttentionTask& task) {
  // So few rows need their lists split to fill a device, even with no group.
  constexpr int kDecodedQueries = 8;
  const bool is_grouped =
      std::holds_alternative<Table>(task.geometry) &&
      (task.problem.group.value() >= 4 || task.problem.queries <= kDecodedQueries);
  return is_fused(task.pass) &&
         (is_grouped || task.unions.words || std::holds_alternative<Blocks>(task.geometry));
}

// What keeps such a call from table_sm80, or null. The decoder asks too, for the workspace.
inline const char* against_table_sm80(const AttentionTask& task) {
  const Problem& p = task.problem;
  const Table* table = std::get_if<Table>(&task.geometry);
  if (p.dtype == DType::kFloat64) return "the tensor-core kernels take no float64";
  if (p.bias || p.mods.weight.applies || p.has_pair_terms() || p.has_columns())
    return "table_sm80 takes no bias, dropout, pair features or additive score";
  if (larger(p.dim, p.value_dim) * size_of(p.dtype) > kMaxListedDimSplits * kListedRowBytes)
    return "table_sm80 takes dim up to 640 in 16 bits, and 320 in float32";
  if (p.alignment < 16) return "the tensor-core kernels need rows of a multiple of 16 bytes";
  // With 4 heads and 33 slots, the gathers' backward pass is the faster by a quarter.
  if (table && !task.unions.words && int64_t{table->slots.value()} * p.group.value() < 512)
    return "table_sm80 takes grouped heads where the group times the slots is 512 or more";
  const int64_t rows = larger(int64_t{p.queries} * p.heads, int64_t{p.keys} * p.key_heads);
  return rows * p.batch.size < 1 << 30 ? nullptr : "table_sm80 takes under 2^30 rows";
}

// `sm90_cost` is `Sm90::cost`. It is asked only about a call that those kernels could take.
Choice choose(const AttentionTask& task, const std::function<std::optional<double>()>& sm90_cost);
Choice choose(const Search& search, int multiprocessors);

}  // namespace jaxknn::gpu
