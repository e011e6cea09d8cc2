#include "cuda/choice.h"

#include "cuda/window_sm80/plan.h"
#include "cuda/window_sm90/plan.h"

namespace jaxknn::gpu {
namespace {

constexpr char kNoSm90[] = "this device or build has no sm_90a kernels";

// Both sides are microseconds of one multiprocessor, fitted on an H100. The batch does not enter,
// so that `vmap` does not change the kernel.
bool sm90_is_faster(double cost, const Problem& p, const Window& window) {
  int rank = 0;
  for (const WindowAxis& axis : window.axes) rank += axis.size > 1;
  double reach = 1;  // of a patch
  for (const WindowAxis& axis : window.axes) {
    const double extent = axis.size > 1 ? std::pow(16, 1.0 / rank) : 1;
    reach *= smaller<double>(axis.size + larger(extent - axis.stride.value(), 0.0),
                             axis.places(Side::kKeys));
  }
  const int dim = larger(p.dim, p.value_dim);
  const double for_width = dim <= 32 ? 0.55 : dim <= 64 ? 1 : dim <= 128 ? 1.5 : 3;
  const double per_cost = p.bias ? 0.0035 : 0.003;
  return per_cost * cost < for_width * (0.8 + 0.0122 * reach) * p.queries / kConsumerTokens;
}

// Each of these two says what keeps a window from its kernels, or gives null.
const char* against_sm80(const Problem& p) {
  if (p.dtype == DType::kFloat64) return "the tensor-core kernels take no float64";
  if (larger(p.dim, p.value_dim) > kMaxDimSplits * split_dim(size_of(p.dtype)))
    return "the tensor-core kernels take dim up to 768 in 16 bits, and 512 in float32";
  if (p.alignment < 16) return "the tensor-core kernels need rows of a multiple of 16 bytes";
  if (int64_t{p.batch.size} * p.heads > INT32_MAX / 2) return "the batch has 2^30 heads or more";
  return nullptr;
}

const char* against_sm90(const Problem& p, const Window& window) {
  if (size_of(p.dtype) != 2) return "window_sm90 takes only 16-bit features";
  if (larger(p.dim, p.value_dim) > kSm90MaxDim) return "window_sm90 takes dim up to 256";
  if (p.mods.weight.applies) return "window_sm90 takes no dropout";
  if (window.frames) return "window_sm90 takes no query offset, nor lengths that move windows";
  if ((p.bias || p.mods.score.applies) && larger(p.dim, p.value_dim) > kSm90MaxDimForTwoSums)
    return "window_sm90 takes a position bias or a soft cap up to dim 128";
  if (p.bias && BiasParts::most(p, window.offsets) < kSm90BiasParts)
    return "window_sm90 needs more queries for so large a position bias";
  const WindowAxis& last = window.axes[kAxes - 1];
  if (p.bias && smaller(last.queries, last.keys) < 2 * last.dilation.value())
    return "window_sm90 takes a position bias only with 2 or more places along the last axis";
  for (const WindowAxis& axis : window.axes) {
    if (axis.dilation.value() > MapShape::kMaxStep) return "window_sm90 takes dilation up to 8";
  }
  // Work tiles are counted in 32 bits, and a map's strides in 40.
  const double rows = 1.0 * p.batch.size * larger(p.queries, p.keys) * p.heads;
  return rows < 1 << 30 ? nullptr : "window_sm90 takes under 2^30 rows";
}

const char* against_sm90(const AttentionTask& task) {
  const Problem& p = task.problem;
  const Blocks b = Listing(task).blocks;
  const bool has_whole_tiles =
      task.unions.words
          ? task.unions.mask_words * Unions::kWordBits == kSm90Block
          : b.query_block.value() % kSm90Block == 0 && b.key_block.value() % kSm90Block == 0;
  if (!has_whole_tiles || b.table.pairs == 0 || p.keys == 0)
    return "window_sm90 takes blocks of a multiple of 128 tokens, and tiled tables from 512 slots";
  if (size_of(p.dtype) != 2) return "window_sm90 takes only 16-bit features";
  if (larger(p.dim, p.value_dim) > kSm90MaxDimForTwoSums)
    return "window_sm90 takes blocks and tiled tables with dim up to 128";
  if (p.mods.apply() && task.unions.words)
    return "window_sm90 takes no tiled table with a soft cap";
  if (b.run_queries.value() != p.queries) return "window_sm90 takes no keys that a batch shares";
  if (Partials(Listing(task), p, Pass::kForward, INT64_MAX).splits > 1)
    return "window_sm90 needs more queries to fill the device";
  return nullptr;
}

}  // namespace

Choice choose(const AttentionTask& task, const std::function<std::optional<double>()>& sm90_cost) {
  const Problem& p = task.problem;
  if (const Window* window = std::get_if<Window>(&task.geometry); window && is_fused(task.pass)) {
    if (const char* reason = against_sm80(p)) return {Family::kGather, reason};
    if (const char* reason = against_sm90(p, *window)) return {Family::kWindowSm80, reason};
    const std::optional<double> cost = sm90_cost();
    if (!cost) return {Family::kWindowSm80, kNoSm90};
    if (sm90_is_faster(*cost, p, *window)) return {Family::kWindowSm90};
    return {Family::kWindowSm80, "window_sm90's tiles would be mostly empty in so small a window"};
  }
  if (shares_keys(task)) {
    if (const char* reason = against_table_sm80(task)) return {Family::kGather, reason};
    if (Partials(Listing(task), p, task.pass, task.most_partials).matrices_bytes > 0)
      return {Family::kTableGemm};
    if (!task.unions.words && std::holds_alternative<Table>(task.geometry))
      return {Family::kTableSm80};
    if (const char* reason = against_sm90(task)) return {Family::kTableSm80, reason};
    return sm90_cost() ? Choice{Family::kWindowSm90} : Choice{Family::kTableSm80, kNoSm90};
  }
  const bool is_double = p.dtype == DType::kFloat64;
  const bool sums = task.pass == Pass::kAggregate;
  if ((sums || task.pass == Pass::kPool) && std::holds_alternative<Table>(task.geometry)) {
    if (!is_double && (p.alignment == 16 || (sums && has_8_byte_chunks(p))))
      return {Family::kTableRows};
    return {Family::kGather, "table_rows takes no float64, and needs aligned rows"};
  }
  const Edges* edges = std::get_if<Edges>(&task.geometry);
  if (task.pass == Pass::kScores && edges && !is_double && p.alignment >= 8 &&
      p.dim * size_of(p.dtype) <= kShortScoreBytes &&
      int64_t{edges->pairs} * p.heads < INT32_MAX - 1024) {
    return {Family::kShortScores};
  }
  return {Family::kGather};
}

Choice choose(const Search& s, int multiprocessors) {
  if (s.filters) return {Family::kTensorFilter};
  if (!s.use_tree() || s.task != Search::Task::kNeighbors) return s.method;
  if (s.dtype != DType::kFloat32 || s.dim > 3)
    return {Family::kTree, "tree_packets takes float32 points with up to 3 axes"};
  if (s.has_queries || s.clouds != s.batch.size)
    return {Family::kTree, "tree_packets needs the queries to be the points"};
  if (s.last_points) return {Family::kTree, "tree_packets is not causal"};
  if (s.width > 24) return {Family::kTree, "tree_packets takes up to 24 neighbors"};
  // A packet takes half the instructions of 32 descents, but so long that only many hide the last.
  if (int64_t{s.clouds} * s.query_count / 32 < 128 * multiprocessors)
    return {Family::kTree, "tree_packets needs more points to fill the device"};
  return {Family::kTreePackets};
}

}  // namespace jaxknn::gpu
