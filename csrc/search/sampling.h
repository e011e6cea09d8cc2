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

  template <class Real>
  JAXKNN_PORTABLE Home positions_in(const Cloud<Real>& cloud) const {
    return cloud.positions_of(segment, segment);
  }
};

template <class Real>
JAXKNN_PORTABLE const Cloud<Real>& cloud_of(const Cloud<Real>& cloud) {
  return cloud;
}

template <class Real, int kDim>
JAXKNN_PORTABLE const Cloud<Real>& cloud_of(const Tree<Real, kDim>& tree) {
  return tree.cloud;
}

// Whether a squared distance may have overflowed or underflowed while a run took its samples. It is
// then redone with rescaled ones. `any` joins what the `workers` find.
template <class Real, class Any>
JAXKNN_PORTABLE bool left_range(const Search& s, int entry, const SampleRun& run,
                                const Cloud<Real>& cloud, const Home& home, int worker, int workers,
                                Any any) {
  using Range = SquareRange<Real>;
  if (run.segment == kNoSegment) return false;
  bool huge = false, tiny = false, near = false;
  for (int position = home.begin + worker; position < home.end; position += workers) {
    const bool counts = cloud.segments[position] == run.segment;
    for (int a = 0; a < cloud.axes; ++a) {
      const Real size = std::fabs(cloud.point(position)[a * kFan]);
      huge |= counts & (size > Range::kHuge), tiny |= counts & (size > 0) & (size < Range::kTiny);
    }
  }
  if (any(huge)) return true;
  if (!any(tiny)) return false;
  // Each sample lies nearer to the earlier ones, so only the last can show an underflow.
  const int* const found = s.found.at<const int>(entry);
  const int last = first_where(run.begin, run.end, [&](int i) { return found[i] < 0; }) - 1;
  const auto point = [&](int i) {
    return s.points.at<const Real>(s.batch, entry) + int64_t{found[i]} * s.dim;
  };
  for (int i = run.begin + worker; i < last; i += workers) {
    const auto side = [&](int a) { return point(i)[a] - point(last)[a]; };
    near |= measure<true>(side, s.dim) < Range::kShortest;
  }
  return any(near);
}

template <class Real>
struct SampleState {
  int pitch, runs, slots;
  Real* nearest;           // [batch, pitch]: the squared distance to the nearest sample
  Farthest<Real>* leaves;  // [batch, slots]
  Farthest<Real>* nodes;   // the same for their parents

  SampleState(Arena& arena, const Search& s, int pitch)
      : pitch(pitch),
        runs(s.run_starts ? s.width : 1),
        slots(s.use_tree() ? pitch / kFan + runs : 0) {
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
