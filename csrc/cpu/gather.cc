#include "cpu/gather.h"

#include <atomic>

#include "cpu/backend.h"
#include "cpu/targets.h"

namespace jaxknn::cpu {
namespace {

std::atomic<int> vector_bytes_limit{1 << 10};

template <class Body>
auto with_target(Body body) {
#ifdef __x86_64__
  if (Avx2::supported() && Avx2::kVectorBytes <= vector_bytes_limit) return body(Avx2{});
#endif
  return body(Baseline{});
}

}  // namespace

int vector_bytes() {
  return with_target([](auto target) { return target.kVectorBytes; });
}

void limit_vector_bytes(int bytes) { vector_bytes_limit = bytes; }

void Backend::attend(Pass pass, const Problem& problem, const Geometry& geometry) const {
  with_target([&](auto target) {
    with_float_type(problem.dtype, [&](auto element) {
      const auto run = [&](const auto& kind) {
        run_pass<decltype(target), decltype(element)>(pass, problem, kind, workers);
      };
      std::visit(run, geometry);
    });
  });
}

}  // namespace jaxknn::cpu
