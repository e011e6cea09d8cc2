// The state of farthest point sampling, and how its runs divide the work.
#pragma once

#include "search/tree.h"

namespace jaxknn {

// One cloud's samples. Those of different runs never touch the same state.
struct SampleRun {
  int begin = 0, end = 0;  // among the samples
  uint32_t segment = 0;

  JAXKNN_PORTABLE SampleRun(const Search& s, int entry, int run) {
    if (!s.run_starts) {
      end = run == 0 ? s.width : 0;
      return;
    }
    const int* starts = s.run_starts.at<const int>(s.batch, entry);
    begin = clamp(starts[run], 0, s.width), end = clamp(starts[run + 1], begin, s.width);
    const int id = begin < end ? s.sample_segment_ids.at<const int>(s.batch, entry)[begin] : 0;
    segment = id < 0 ? kNoSegment : id;
  }
};

template <class Real>
struct SampleState {
  int pitch, runs, slots;
  Real* nearest;           // [batch, pitch]: the squared distance to the nearest sample
  Farthest<Real>* leaves;  // [batch, slots]
  Farthest<Real>* nodes;   // the same for their parents

  SampleState(Arena& arena, const Search& s, int pitch)
      : pitch(pitch),
        runs(s.run_starts ? s.width : 1),
        slots(s.use_tree ? pitch / kFan + runs : 0) {
    nearest = arena.take<Real>(int64_t{s.batch.size} * pitch);
    leaves = arena.take<Farthest<Real>>(int64_t{s.batch.size} * slots);
    nodes = arena.take<Farthest<Real>>(int64_t{s.batch.size} * slots);
  }

  // Runs are in the order of their points, so a shift by the run keeps apart two that share a leaf.
  JAXKNN_PORTABLE SampleState of(int entry, int run) const {
    SampleState one = *this;
    one.nearest += int64_t{entry} * pitch;
    one.leaves += int64_t{entry} * slots + run, one.nodes += int64_t{entry} * slots + run;
    return one;
  }

  JAXKNN_PORTABLE Farthest<Real> update(const Cloud<Real>& cloud, int position, Real squared,
                                        const Farthest<Real>& last) const {
    nearest[position] = nearest_after(last, position, nearest[position], squared);
    return {nearest[position], cloud.index(position), position};
  }
};

// A point's squared distance to the nearest sample, once it knows of the last. Before the first
// sample, `last.index` is kNoIndex and `old` means nothing.
template <class Real>
JAXKNN_PORTABLE Real nearest_after(const Farthest<Real>& last, int position, Real old,
                                   Real squared) {
  return last.index == kNoIndex      ? kInfinity<Real>
         : position == last.position ? -1
                                     : smaller(old, squared);
}

}  // namespace jaxknn
