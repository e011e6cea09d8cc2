#pragma once

#include "cuda/backend.h"

namespace jaxknn::gpu {

// Defined in passes.cuh. Each element type has a .cu file, so that they compile in parallel.
template <class T>
void run_match(const MatchTask& task, Stream stream);

// From `cells`, fills the rest of a match's workspace.
void sort_cells(const Problem& problem, const Match& match, Stream stream);

}  // namespace jaxknn::gpu
