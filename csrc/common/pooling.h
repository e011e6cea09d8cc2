// The rule of a pool's maximum: the first of the largest numbers wins, and a NaN beats all others.
#pragma once

#include "common/numeric.h"

namespace jaxknn {

// Whether `x` replaces an earlier `best`. For vectors, it gives a mask.
template <class X>
JAXKNN_PORTABLE auto beats(X x, X best) {
  return ((x <= best) == 0) & (best == best);
}

}  // namespace jaxknn
