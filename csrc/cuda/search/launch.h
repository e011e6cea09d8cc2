#pragma once

#include "cuda/backend.h"

namespace jaxknn::gpu {

void launch_search(const Search& search, Stream stream);

}  // namespace jaxknn::gpu
