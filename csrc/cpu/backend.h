// The CPU kernels' entry points.
#pragma once

#include "common/arena.h"
#include "cpu/workers.h"
#include "geometry/geometry.h"
#include "geometry/match.h"
#include "search/search.h"

namespace jaxknn::cpu {

struct Backend {
  static constexpr bool kIsGpu = false;

  Workers workers;

  Choice attend(const AttentionTask& task) const;
  Choice match(const MatchTask& task) const;
  Choice transpose(const Transposition& transposition) const;
  Choice search(const Search& search, const Arena& arena) const;
};

void attend_in_patches(Pass pass, const Problem& problem, const Geometry& geometry,
                       const Workers& workers);

void check_seal(const Seal& seal, const Workers& workers);

// The widest vectors that the kernels use on this processor.
int vector_bytes();

// Lets tests reach the code that narrower processors run.
void limit_vector_bytes(int bytes);

}  // namespace jaxknn::cpu
