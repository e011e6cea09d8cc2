#pragma once

#include "cuda/backend.h"

namespace jaxknn::gpu {

Choice launch_search(const Search& search, const Arena& arena, Stream stream);

}  // namespace jaxknn::gpu
