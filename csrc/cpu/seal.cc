#include <atomic>
#include <vector>

#include "cpu/backend.h"
#include "cpu/targets.h"

namespace jaxknn::cpu {

void check_seal(const Seal& seal, const Workers& workers) {
  constexpr int kPartsPerTask = 64;
  const int64_t parts = int64_t{seal.batch.size} * seal.parts();
  std::vector<std::atomic<bool>> spoiled(parts > 0 ? seal.batch.size : 0);
  workers.run(ceil_div<int64_t>(parts, kPartsPerTask), [&](int64_t task) {
    with_widest_target([&](auto target) {
      target.run([&] {
        const int64_t end = smaller((task + 1) * kPartsPerTask, parts);
        for (int64_t part = task * kPartsPerTask; part < end; ++part) {
          const int entry = static_cast<int>(part / seal.parts());
          if (seal.difference(entry, part % seal.parts(), 0, 1) && !spoiled[entry].exchange(true))
            seal.spoil(entry, 0, 1);
        }
      });
    });
  });
}

}  // namespace jaxknn::cpu
