// Which family of kernels runs a call, for `jaxknn.explain`.
#pragma once

namespace jaxknn {

enum class Family {
  kGather,
  kTableRows,
  kShortScores,
  kTableSm80,
  kTableGemm,
  kWindowSm80,
  kWindowSm90,
  kWindowPatches,
  kBlockPatches,
  kTablePatches,
  kMatch,
  kCountingSort,
  kRadixSort,
  kMergeSort,
  kBruteForce,
  kTensorFilter,
  kTree,
  kTreePackets
};

struct Choice {
  Family family;
  const char* reason = "";  // why no faster family runs, if there is one

  const char* name() const {
    constexpr const char* kNames[] = {
        "gather",      "table_rows", "short_scores", "table_sm80",    "table_gemm", "window_sm80",
        "window_sm90", "window",     "blocks",       "grouped_heads", "match",      "counting_sort",
        "radix_sort",  "merge_sort", "brute_force",  "tensor_filter", "tree",       "tree_packets"};
    return kNames[static_cast<int>(family)];
  }
};

}  // namespace jaxknn
