// Faulting in a fresh result 4 KB at a time can take longer than computing it.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace jaxknn::cpu {

// Asks Linux for huge pages, as NumPy does for its arrays. A refusal changes nothing but the speed.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 1 << 21;
  if (bytes < 2 * kHuge) return;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (begin + kHuge - 1) / kHuge * kHuge,
                  end = (begin + bytes) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxknn::cpu
