// The order in which the tokens of a table or an edge list are taken.
//
// In a shuffled cloud, consecutive tokens share no rows, and every gather goes to memory. Tokens
// with the same least neighbor share most of theirs, so they are put together. The order changes
// from run to run; no result depends on it.
#pragma once

#include "cuda/backend.h"

namespace jaxknn::gpu {

// One batch entry's part of the problem's `reordering`.
struct Reordering {
  static constexpr int kHeader = 2;

  static int64_t words_for(int tokens) { return kHeader + int64_t{3} * tokens; }

  int* words;
  int tokens;

  JAXKNN_PORTABLE int& are_grouped() const { return words[0]; }
  JAXKNN_PORTABLE int& placed() const { return words[1]; }
  JAXKNN_PORTABLE int* order() const { return words + kHeader; }
  JAXKNN_PORTABLE int* group_of() const { return order() + tokens; }
  JAXKNN_PORTABLE int* counts() const { return group_of() + tokens; }  // and then their starts
};

template <class G>
inline constexpr bool kMayReorder = std::is_same_v<G, Table> || std::is_same_v<G, Edges>;

// Fills the problem's `reordering` for a side. Returns false, and does nothing, if that could not
// pay.
template <Side kSide, class G>
bool plan_reordering(const Problem& p, const G& geometry, Stream stream);

}  // namespace jaxknn::gpu
