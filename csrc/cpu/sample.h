// Farthest point sampling of one cloud on the CPU.
#pragma once

#include <vector>

#include "search/sampling.h"

namespace jaxknn::cpu {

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
  const Home home = run.positions_in(cloud);
  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    return farthest_in<Real>(home.begin / kFan, ceil_div(home.end, kFan), [&](int leaf) {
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

// Keeps the farthest point of each node, and skips those that a sample is too far from to change.
template <bool kRescaled, class Real, int kDim>
class TreeSampler {
 public:
  static constexpr int kTop = Tree<Real, kDim>::kMaxLevels - 1;

  TreeSampler(const Tree<Real, kDim>& tree, const SampleState<Real>& state, const Home& home)
      : tree_(tree), state_(state), home_(home) {
    for (int level = 0; level <= kTop; ++level)
      bests_[level].resize(end_of(level) - begin_of(level));
  }

  // The farthest point under one parent's children on `kLevel`, once all know of the last sample.
  template <int kLevel>
  Farthest<Real> refresh(int parent, const Query<Real, kDim, false, kRescaled>& sample,
                         const Farthest<Real>& last) {
    const int begin = larger(parent * kFan, begin_of(kLevel));
    const int end = smaller((parent + 1) * kFan, end_of(kLevel));
    return farthest_in<Real>(begin, end, [&](int i) {
      if constexpr (kLevel < 0) {
        const Real squared = sample.squared_to(tree_.cloud.template point<kDim>(i));
        return state_.update(tree_.cloud, i, squared, last);
      } else {
        Farthest<Real>& best = bests_[kLevel][i - begin_of(kLevel)];
        // A level above the tree has one node, which holds every sample.
        if (last.index == kNoIndex || i == last.position >> kFanBits * (kLevel + 1) ||
            sample.bound(tree_.box(tree_.starts[kLevel] + i)) < best.squared)
          best = refresh<kLevel - 1>(i, sample, last);
        return best;
      }
    });
  }

 private:
  int begin_of(int level) const { return home_.begin >> kFanBits * (level + 1); }
  int end_of(int level) const { return ((home_.end - 1) >> kFanBits * (level + 1)) + 1; }

  const Tree<Real, kDim>& tree_;
  const SampleState<Real>& state_;
  const Home home_;
  std::vector<Farthest<Real>> bests_[kTop + 1];
};

template <bool kRescaled, class Real, int kDim>
void sample(const Search& s, int entry, const SampleRun& run, const Tree<Real, kDim>& tree,
            const SampleState<Real>& state) {
  const Home home = run.positions_in(tree.cloud);
  TreeSampler<kRescaled, Real, kDim> sampler(tree, state, home);
  take_samples<Real>(s, entry, run, [&](const Farthest<Real>& last) {
    if (home.begin >= home.end) return Farthest<Real>{};
    return sampler.template refresh<decltype(sampler)::kTop>(0, {tree.cloud, last.position}, last);
  });
}

}  // namespace jaxknn::cpu
