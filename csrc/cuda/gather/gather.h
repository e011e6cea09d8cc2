#pragma once

#include "cuda/backend.h"

namespace jaxknn::gpu {

// Defined in passes.cuh. Each element type has a .cu file, so that they compile in parallel.
template <class T>
void run_gather(Pass pass, const Problem& problem, const Geometry& geometry, Stream stream);

// Returns false, and does nothing, unless the rows are short.
bool run_short_scores(const Problem& problem, const Edges& edges, Stream stream);

void clear_empty_edges(Pass pass, const Problem& problem, const Edges& edges, Stream stream);

void check_seal(const Seal& seal, Stream stream);

}  // namespace jaxknn::gpu
