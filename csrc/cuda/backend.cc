#include "cuda/backend.h"

#include "cuda/built.h"
#include "cuda/choice.h"
#include "cuda/gather/leaks.h"

namespace jaxknn::gpu {
namespace {

template <class T>
void run_on_tensor_cores(Family family, const AttentionTask& task, Stream stream) {
  const Problem& p = task.problem;
  const Window* window = std::get_if<Window>(&task.geometry);
  if constexpr (is_built<T>("window_sm90")) {
    if (family == Family::kWindowSm90) Sm90<T>::run(task, stream);
  }
  if (family == Family::kWindowSm80) {
    if constexpr (is_built<T>("window_sm80")) {
      run_patches<T>(task.pass, p, *window, stream);
    } else {
      throw left_out<T>("window_sm80");
    }
  }
  if (family == Family::kTableSm80) {
    if constexpr (is_built<T>("table_sm80")) {
      run_lists<T>(task, stream);
    } else {
      throw left_out<T>("table_sm80");
    }
  }
  if (family == Family::kTableGemm) run_gemms(task, stream);
  if (window) return redo_leaks(task.pass, p, *window, stream);
  redo_leaks(task.pass, task.for_gathers().problem, Listing(task).blocks, stream);
  // With unions, whose checksum comes last, only that pass reads the order by key.
  Seal seal = task.seal;
  for (int i = 0; task.unions.words && i < seal.array_count - 1; ++i)
    seal.arrays[i].only_if = p.leak_flag + 1;
  check_seal(seal, stream);
}

template <class T>
void run(Family family, const AttentionTask& task, Stream stream) {
  const Problem& p = task.problem;
  const Edges* edges = std::get_if<Edges>(&task.geometry);
  // It reads the caller's own list and no sorted order, so it needs no seal.
  if (family == Family::kShortScores) return run_short_scores(p, *edges, stream);
  if (family != Family::kGather && family != Family::kTableRows)
    return run_on_tensor_cores<T>(family, task, stream);
  if constexpr (is_built<T>("gather")) {
    if (edges) clear_empty_edges(task.pass, p, *edges, stream);
    run_gather<T>(family, task.for_gathers(), stream);
    add_projection(task.pass, p, stream);
    write_feature_gradients(p, task.geometry, stream);
    return check_seal(task.seal, stream);
  }
  throw left_out<T>("gather");
}

}  // namespace

Choice Backend::attend(const AttentionTask& task) const {
  Choice choice;
  with_float_type(task.problem.dtype, [&](auto element) {
    using T = decltype(element);
    choice = choose(task, [&]() -> std::optional<double> {
      if constexpr (is_built<T>("window_sm90")) return Sm90<T>::cost(task);
      return std::nullopt;
    });
    if (task.problem.batch.size > 0) run<T>(choice.family, task, stream_);
  });
  return choice;
}

Choice Backend::match(const MatchTask& task) const {
  with_float_type(task.problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (task.problem.batch.size == 0) return;
    if constexpr (is_built<T>("match")) return run_match<T>(task, stream_);
    throw left_out<T>("match");
  });
  return {Family::kMatch};
}

Choice Backend::search(const Search& search, const Arena& arena) const {
  if constexpr (is_built("search")) return launch_search(search, arena, stream_);
  throw left_out("search");
}

}  // namespace jaxknn::gpu
