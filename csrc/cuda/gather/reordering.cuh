#pragma once

#include "cuda/device/ptx.cuh"
#include "cuda/gather/reordering.h"

namespace jaxknn::gpu {

// What a kernel reads of one batch entry's order. `is_planned` comes from `plan_reordering`.
class TokenOrder {
 public:
  JAXKNN_DEVICE TokenOrder(const Problem& p, int entry, int tokens, bool is_planned)
      : p_(p),
        entry_(entry),
        tokens_(tokens),
        applies_(is_planned && load_lasting(&own().are_grouped())) {}

  JAXKNN_DEVICE int operator[](int index) const { return applies_ ? own().order()[index] : index; }

 private:
  JAXKNN_DEVICE Reordering own() const { return {p_.reordering.at<int>(entry_), tokens_}; }

  const Problem& p_;
  const int entry_, tokens_;
  const bool applies_;
};

}  // namespace jaxknn::gpu
