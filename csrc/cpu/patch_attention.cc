#include "cpu/patch_attention.h"

#include "cpu/backend.h"
#include "cpu/targets.h"

namespace jaxknn::cpu {

void attend_in_patches(Pass pass, const Problem& problem, const Geometry& geometry,
                       const Workers& workers) {
  with_widest_target([&](auto target) {
    with_float_type(problem.dtype, [&](auto element) {
      run_patch_pass<decltype(target), decltype(element)>(pass, problem, geometry, workers);
    });
  });
}

}  // namespace jaxknn::cpu
