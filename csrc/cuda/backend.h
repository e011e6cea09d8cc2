// The CUDA kernels' entry points. They only enqueue work on the stream.
#pragma once

#include "common/problem.h"
#include "geometry/geometry.h"
#include "geometry/match.h"
#include "search/search.h"

struct CUstream_st;

namespace jaxknn::gpu {

using Stream = CUstream_st*;

class Backend {
 public:
  explicit Backend(Stream stream) : stream_(stream) {}

  void attend(const AttentionTask& task) const;
  void match(const MatchTask& task) const;
  void transpose(const Transposition& transposition) const;
  void search(const Search& search) const;

 private:
  Stream stream_;
};

}  // namespace jaxknn::gpu
