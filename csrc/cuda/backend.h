// The CUDA kernels' entry points. They only enqueue work on the stream.
#pragma once

#include "common/arena.h"
#include "common/choice.h"
#include "common/problem.h"
#include "cuda/device/stream.h"
#include "geometry/geometry.h"
#include "geometry/match.h"
#include "search/search.h"

namespace jaxknn::gpu {

class Backend {
 public:
  static constexpr bool kIsGpu = true;

  explicit Backend(Stream stream) : stream_(stream) {}

  Choice attend(const AttentionTask& task) const;
  Choice match(const MatchTask& task) const;
  Choice transpose(const Transposition& transposition) const;
  Choice search(const Search& search, const Arena& arena) const;

 private:
  Stream stream_;
};

}  // namespace jaxknn::gpu
