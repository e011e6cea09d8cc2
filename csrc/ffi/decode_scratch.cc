// Gives an attention call its parts of the workspace.
#include "common/bias_parts.h"
#include "cuda/choice.h"
#include "cuda/gather/reordering.h"
#include "ffi/decode.h"

namespace jaxknn {
namespace {

// Room for the CUDA gathers to reorder the tokens, and to sum long rows in splits.
void take_gather_scratch(Problem& p, int64_t pairs, bool has_long_rows, Arena& arena) {
  // With fewer pairs than that, reordering never pays.
  p.reordering_words =
      static_cast<int>(smaller(gpu::Reordering::words_for(larger(p.queries, p.keys)), pairs));
  p.reordering = arena.array(p.batch, p.reordering_words, sizeof(int));
  if (has_long_rows) p.workspace = arena.bytes(smaller<int64_t>(p.batch.size * pairs, 1 << 19) * 8);
}

// Whether so many bytes for each pair and head stay, with the rows' own terms, within three times
// the query's size.
bool has_room(const Problem& p, int64_t pairs, int pair_bytes) {
  return pair_bytes * pairs <= int64_t{p.queries} * (3 * p.dim * size_of(p.dtype) - 24);
}

// Those of cuda/gather/slot_terms.cuh.
bool suits_slot_terms(const AttentionTask& task, int64_t pairs) {
  const Problem& p = task.problem;
  const bool is_listed =
      std::holds_alternative<Table>(task.geometry) || std::holds_alternative<Edges>(task.geometry);
  const int dim = larger(p.dim, p.value_dim);
  const bool has_layout = p.dtype == DType::kBFloat16 && dim > 16 && dim <= 512;
  return is_listed && has_layout && p.heads == p.key_heads && !p.mods.score.applies &&
         !p.has_pair_terms() && !p.has_columns() && has_room(p, pairs, sizeof(uint32_t));
}

// The PairDots of cuda/gather/pair_terms.cuh.
bool suits_pair_dots(const Problem& p, int64_t pairs) {
  return (p.pair_key || p.pair_value) && !p.vector && p.dtype != DType::kFloat64 &&
         has_room(p, pairs, sizeof(PairDots));
}

}  // namespace

void take_workspace(const Reader& in, AttentionTask& task, int64_t pairs, Arena& arena,
                    bool on_gpu) {
  Problem& p = task.problem;
  const Pass pass = task.pass;
  const bool is_window = std::holds_alternative<Window>(task.geometry);
  const bool has_edges = std::holds_alternative<Edges>(task.geometry);
  const bool has_lists = on_gpu && gpu::shares_keys(task) && !gpu::against_table_sm80(task);
  const bool may_tile = has_lists || (on_gpu && is_window && is_fused(pass));
  if (may_tile) p.leak_flag = arena.take<int>(2);
  if (pass == Pass::kBackward) {
    const int bytes = may_tile ? sizeof(TileTerms) : 2 * size_of(real_of(p.dtype));
    p.row_terms = arena.array(p.batch, p.queries, p.heads * bytes);
    if (p.has_columns()) p.pair_dots = arena.array(p.batch, pairs, p.heads * sizeof(PairDots));
    if (may_tile && is_window && larger(p.dim, p.value_dim) > gpu::kSm90MaxDimForTwoSums)
      p.own_logsumexp = arena.array(p.batch, p.queries, p.heads * sizeof(float));
  }
  if (p.d_position_bias) p.workspace = arena.bytes(BiasParts::bytes(p, in.count("offsets")));
  if (on_gpu && (has_edges || std::holds_alternative<Table>(task.geometry)))
    take_gather_scratch(p, pairs, in.has("d_key") || is_to_keys(pass) || has_edges, arena);
  if (on_gpu && !may_tile && in.has("d_key")) {
    if (suits_slot_terms(task, pairs))
      p.slot_terms = arena.array_if_free(p.batch, pairs, p.heads * sizeof(uint32_t));
    if (suits_pair_dots(p, pairs))
      p.pair_dots = arena.array_if_free(p.batch, pairs, p.heads * sizeof(PairDots));
  }
  if (has_lists) {
    // With less room than the rule gives, as under symbolic shapes, chunks are smaller.
    for (task.most_partials = gpu::kMostPartials; task.most_partials > 0; task.most_partials /= 2) {
      const gpu::Partials partials(gpu::Listing(task), p, pass, task.most_partials);
      task.partials = arena.bytes_if_free(partials.bytes);
      if (task.partials.bytes == partials.bytes) return;
    }
  }
}

}  // namespace jaxknn
