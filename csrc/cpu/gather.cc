#include "cpu/gather.h"

#include "common/empty_edges.h"
#include "cpu/backend.h"
#include "cpu/targets.h"

namespace jaxknn::cpu {

int vector_bytes() {
  return with_widest_target([](auto target) { return target.kVectorBytes; });
}

void limit_vector_bytes(int bytes) { vector_bytes_limit = bytes; }

Choice Backend::attend(const AttentionTask& task) const {
  const Pass pass = task.pass;
  const Problem& problem = task.problem;
  const Geometry& geometry = task.geometry;
  const Window* window = std::get_if<Window>(&geometry);
  const Choice choice = {window && is_fused(pass) ? Family::kWindowPatches : Family::kGather};
  if (problem.batch.size == 0) return choice;
  if (choice.family == Family::kWindowPatches)
    return attend_in_patches(pass, problem, *window, workers), choice;
  if (const Edges* edges = std::get_if<Edges>(&geometry)) {
    ClearEmptyEdges::for_each(pass, problem, *edges, [&](const ClearEmptyEdges& clear) {
      for (int entry = 0; entry < problem.batch.size; ++entry) clear(entry, 0, 1);
    });
  }
  with_target([&](auto target) {
    with_float_type(problem.dtype, [&](auto element) {
      if (is_rare(pass, problem))
        return run_rare_pass<decltype(target), decltype(element)>(pass, problem,
                                                                  AnyGeometry(geometry), workers);
      const auto run = [&](const auto& kind) {
        run_pass<decltype(target), decltype(element)>(pass, problem, kind, workers);
      };
      std::visit(run, geometry);
    });
  });
  check_seal(task.seal, workers);
  return choice;
}

}  // namespace jaxknn::cpu
