#pragma once

#include "cuda/backend.h"

namespace jaxknn::gpu {

// Defined in passes.cuh. Each element type has a .cu file, so that they compile in parallel.
template <class T>
void run_gather(Family family, const AttentionTask& task, Stream stream);

void run_short_scores(const Problem& problem, const Edges& edges, Stream stream);

void clear_empty_edges(Pass pass, const Problem& problem, const Edges& edges, Stream stream);

void check_seal(const Seal& seal, Stream stream);

}  // namespace jaxknn::gpu
