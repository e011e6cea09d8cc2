#pragma once

#include "common/bias_parts.h"
#include "cuda/backend.h"

namespace jaxknn::gpu {

// Adds the parts up into the problem's d_position_bias.
void sum_bias_parts(const Problem& p, const BiasParts& parts, Stream stream);

}  // namespace jaxknn::gpu
