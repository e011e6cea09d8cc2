#include "cpu/gather.h"

#include "common/empty_edges.h"
#include "common/feature_gradients.h"
#include "cpu/backend.h"
#include "cpu/targets.h"

namespace jaxknn::cpu {
namespace {

template <class Column>
void write_features(const FeatureGradients& task, const Workers& workers) {
  constexpr int64_t kPairs = 1024;
  const int64_t runs = ceil_div<int64_t>(task.pairs, kPairs);
  workers.run(task.batch.size * runs, [&](int64_t run) {
    const int64_t first = run % runs * kPairs;
    for (int pair = first; pair < smaller<int64_t>(first + kPairs, task.pairs); ++pair) {
      for (int part = 0; part < task.parts.value(); ++part)
        task.write<Column>(run / runs, pair, part, [](Column x) { return widen(x); });
    }
  });
}

// What keeps each geometry from the patch kernels, or null. Both sides must fill their patches,
// since all passes must round a score alike.
constexpr int kFewestLanes = 8;

const char* against_patches(const Problem& p, const Blocks& blocks) {
  const int64_t queries = int64_t{blocks.query_block.value()} * p.heads;
  return smaller<int64_t>(queries, blocks.key_block.value()) < kFewestLanes
             ? "a block has fewer than 8 keys, or 8 queries times grouped heads"
             : nullptr;
}

const char* against_patches(const Problem& p, const Table& table) {
  if (p.group.value() < kFewestLanes) return "";
  if (p.bias || p.has_pair_terms() || p.has_columns())
    return "grouped_heads takes no bias, pair features or additive score";
  return table.pairs == 0 || p.keys == 0 || table.slots.value() < p.keys / 8
             ? "grouped_heads needs a query to pick an eighth of the keys"
             : nullptr;
}

Choice choose(Pass pass, const Problem& p, const Geometry& geometry) {
  if (!is_fused(pass) || std::holds_alternative<Edges>(geometry)) return {Family::kGather};
  if (std::holds_alternative<Window>(geometry)) return {Family::kWindowPatches};
  const Blocks* blocks = std::get_if<Blocks>(&geometry);
  if (const char* reason =
          blocks ? against_patches(p, *blocks) : against_patches(p, std::get<Table>(geometry)))
    return {Family::kGather, reason};
  if (larger(int64_t{p.queries} * p.heads, int64_t{p.keys} * p.key_heads) > 1 << 29)
    return {Family::kGather, "there are too many tokens times heads"};
  return {blocks ? Family::kBlockPatches : Family::kTablePatches};
}

void attend_by_gathers(Pass pass, const Problem& problem, const Geometry& geometry,
                       const Workers& workers) {
  if (const Edges* edges = std::get_if<Edges>(&geometry)) {
    ClearEmptyEdges::for_each(pass, problem, *edges, [&](const ClearEmptyEdges& clear) {
      for (int entry = 0; entry < problem.batch.size; ++entry) clear(entry, 0, 1);
    });
  }
  with_target([&](auto target) {
    with_float_type(problem.dtype, [&](auto element) {
      using Target = decltype(target);
      using T = decltype(element);
      if (is_rare(pass, problem) || std::holds_alternative<Blocks>(geometry))
        return run_rare_pass<Target, T>(pass, problem, AnyGeometry(geometry), workers);
      const auto run = [&](const auto& kind) {
        if constexpr (!std::is_same_v<decltype(kind), const Blocks&>)
          run_pass<Target, T>(pass, problem, kind, workers);
      };
      std::visit(run, geometry);
    });
  });
  FeatureGradients::if_wanted(problem, geometry, [&](const FeatureGradients& features) {
    (problem.dtype == DType::kBFloat16 ? write_features<BFloat16> : write_features<float>)(features,
                                                                                           workers);
  });
}

}  // namespace

int vector_bytes() {
  return with_widest_target([](auto target) { return target.kVectorBytes; });
}

void limit_vector_bytes(int bytes) { vector_bytes_limit = bytes; }

Choice Backend::attend(const AttentionTask& task) const {
  const Pass pass = task.pass;
  const Problem problem = task.for_gathers().problem;
  const Geometry& geometry = task.geometry;
  const Choice choice = choose(pass, problem, geometry);
  if (problem.batch.size == 0) return choice;
  (choice.family == Family::kGather ? attend_by_gathers : attend_in_patches)(pass, problem,
                                                                             geometry, workers);
  check_seal(task.seal, workers);
  return choice;
}

}  // namespace jaxknn::cpu
