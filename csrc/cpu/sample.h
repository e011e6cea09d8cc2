// Farthest point sampling of one cloud on the CPU.
#pragma once

#include "search/sampling.h"

namespace jaxknn::cpu {

// Whether a sample can change the farthest point of a leaf or of a leaf's parent.
template <class Real, int kDim, class Query>
bool is_touched(const Tree<Real, kDim>& tree, int level, int i, Real farthest, const Query& sample,
                const Farthest<Real>& last) {
  const bool is_near = sample.bound(tree.box(tree.starts[level] + i)) < farthest;
  return is_near | (last.index == kNoIndex) | (i == last.position >> kFanBits * (level + 1));
}

// `step(last)` gives the farthest point, once all know of the last sample.
template <class Real, class Step>
void take_samples(const Search& s, int entry, const SampleRun& run, Step step) {
  Farthest<Real> last;
  bool more = run.segment != kNoSegment;
  for (int i = run.begin; i < run.end; ++i) {
    if (more) last = step(last), more = last.squared >= 0;
    s.found.at<int>(entry)[i] = more ? last.index : -1;
  }
}

template <class Real, class Item>
Farthest<Real> farthest_in(int begin, int end, Item item) {
  Farthest<Real> best;
  for (int i = begin; i < end; ++i) {
    const Farthest<Real> found = item(i);
    if (found.beats(best)) best = found;
  }
  return best;
}

template <bool kRescaled, class Real>
void sample(const Search& s, int entry, const SampleRun& run, const Cloud<Real>& cloud,
            const SampleState<Real>& state) {
  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    return farthest_in<Real>(0, cloud.pitch / kFan, [&](int leaf) {
      const int first = leaf * kFan;
      Real squared[kFan] = {};
      for (int a = 0; !kRescaled && a < cloud.axes; ++a) {
        const Real own = cloud.point(last.position)[a * kFan],
                   *others = cloud.point(first) + a * kFan;
        for (int i = 0; i < kFan; ++i) squared[i] = add_square(squared[i], own - others[i]);
      }
      return farthest_in<Real>(first, first + kFan, [&](int position) {
        if (cloud.segments[position] != run.segment) return Farthest<Real>{};
        if (kRescaled)
          squared[position - first] = cloud.template squared_between<true>(position, last.position);
        return state.update(cloud, position, squared[position - first], last);
      });
    });
  });
}

// Skips the leaves, and their parents, that a sample is too far from to change.
template <bool kRescaled, class Real, int kDim>
void sample(const Search& s, int entry, const SampleRun& run, const Tree<Real, kDim>& tree,
            const SampleState<Real>& state) {
  const Home home = positions_of(run, tree);
  const int begin = home.begin, end = home.end;
  const int first_leaf = begin / kFan, end_leaf = ceil_div(end, kFan);
  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    if (begin >= end) return Farthest<Real>{};
    const Query<Real, kDim, false, kRescaled> at(tree.cloud, last.position);
    const auto refresh = [&](int level, Farthest<Real>* bests, int first, int past, auto redo) {
      return farthest_in<Real>(first, past, [&](int i) {
        if (is_touched(tree, level, i, bests[i].squared, at, last))
          bests[i] = redo(i * kFan, (i + 1) * kFan);
        return bests[i];
      });
    };
    const auto redo_leaf = [&](int first, int past) {
      return farthest_in<Real>(larger(first, begin), smaller(past, end), [&](int position) {
        return state.update(tree.cloud, position,
                            at.squared_to(tree.cloud.template point<kDim>(position)), last);
      });
    };
    return refresh(1, state.nodes, first_leaf / kFan, ceil_div(end_leaf, kFan),
                   [&](int first, int past) {
                     return refresh(0, state.leaves, larger(first, first_leaf),
                                    smaller(past, end_leaf), redo_leaf);
                   });
  });
}

}  // namespace jaxknn::cpu
