// The steps of every search task, over a device's loops, sort and kernels.
#pragma once

#include "search/extremes.h"
#include "search/filter.h"
#include "search/images.h"
#include "search/sampling.h"

namespace jaxknn {

// Each of these does item `i` of one cloud.
template <class Real>
struct CopyPoints {
  Search s;
  Cloud<Real> clouds;
  bool of_queries;
  const Record<Real, 3>* order;  // or null
  JAXKNN_PORTABLE void operator()(int cloud, int i) const {
    const int index =
        order && i < clouds.count ? order[int64_t{cloud} * clouds.count + i].index : i;
    clouds[cloud].copy(s, of_queries, cloud, i, index);
  }
};

template <class Real, int kDim>
struct MakeRecords {
  Search s;
  bool of_queries;
  int count;
  Record<Real, kDim>* records;
  JAXKNN_PORTABLE void operator()(int cloud, int i) const {
    records[int64_t{cloud} * count + i] = Record<Real, kDim>::of(s, of_queries, cloud, i);
  }
};

template <class Real, int kDim>
struct SpreadRecords {
  Cloud<Real> clouds;
  const Record<Real, kDim>* records;
  JAXKNN_PORTABLE void operator()(int cloud, int i) const {
    clouds[cloud].spread(records + int64_t{cloud} * clouds.count, i);
  }
};

// What brute force goes through.
template <class Real>
struct Scanned {
  Cloud<Real> clouds;
  const bool* is_left = nullptr;  // after a filter: for each entry and position of a query
};

// The trees, and each query's home in its own.
template <class Real, int kDim>
struct Located {
  Tree<Real, kDim> trees;
  Home* homes;
  bool* abandoned;  // [clouds, leaves], for the CUDA kernels

  JAXKNN_PORTABLE Home& home(const Search& s, int entry, int position) const {
    return homes[int64_t{s.queries_of(entry)} * s.query_count + position];
  }
};

template <class Real, int kDim>
struct FindHomes {
  Search s;
  Located<Real, kDim> located;
  Cloud<Real> queries;
  JAXKNN_PORTABLE void operator()(int entry, int i) const {
    located.home(s, entry, i) =
        located.trees[s.cloud_of(entry)].home(queries[entry], i, !s.has_queries);
  }
};

template <class Real, int kDim>
struct WriteOrder {
  Search s;
  const Record<Real, kDim>* records;
  JAXKNN_PORTABLE void operator()(int entry, int i) const {
    s.found.at<int>(entry)[i] = records[int64_t{s.cloud_of(entry)} * s.point_count + i].index;
  }
};

// The arena is a copy: what the sort takes is free again once the records have been read.
template <class Real, int kDim, class Device>
const Record<Real, kDim>* sorted_records(const Search& s, Arena arena, const Device& device,
                                         bool of_queries = false) {
  const int clouds = of_queries ? s.batch.size : s.clouds;
  const int count = of_queries ? s.query_count : s.point_count;
  auto* records = arena.take<Record<Real, kDim>>(int64_t{clouds} * count);
  auto* spare = arena.take<Record<Real, kDim>>(int64_t{clouds} * count);
  device.for_each(clouds, count, MakeRecords<Real, kDim>{s, of_queries, count, records});
  device.sort(records, spare, clouds, count);
  return records;
}

template <class Real, int kDim, class Device>
Tree<Real, kDim> build_trees(const Search& s, Arena& arena, const Device& device) {
  const Tree<Real, kDim> trees(arena, s.clouds, s.point_count);
  const auto* records = sorted_records<Real, kDim>(s, arena, device);
  device.for_each(s.clouds, trees.cloud.pitch, SpreadRecords<Real, kDim>{trees.cloud, records});
  for (int level = 0; level < trees.levels; ++level) device.build(trees, s.clouds, level);
  return trees;
}

template <class Real, class Device>
Cloud<Real> copy_points(const Search& s, bool of_queries, int axes, Arena& arena,
                        const Device& device) {
  const int count = of_queries ? s.batch.size : s.clouds;
  const bool sorts = !s.use_tree() && s.groups_segments();
  const Cloud<Real> clouds(arena, count, of_queries ? s.query_count : s.point_count, axes, sorts);
  const auto* order = sorts ? sorted_records<Real, 3>(s, arena, device, of_queries) : nullptr;
  device.for_each(count, clouds.pitch, CopyPoints<Real>{s, clouds, of_queries, order});
  return clouds;
}

// `searched` is what the device's kernels take: the points, or the trees with the queries' homes.
template <class Searched, class Points, class Real, class Device>
void answer_queries(const Search& s, const Searched& searched, const Points& points,
                    const Cloud<Real>& queries, const Device& device) {
  device.neighbors(s, searched, queries);
  // One minus a cosine is a square itself, and a product none, so they leave the range only where
  // they should.
  if (s.cosine || s.dot) return;
  device.for_each(s.batch.size, s.query_count, RedoExtremes<Real, Points>{s, points, queries});
}

template <class Device>
void find_images(const Search& s, Arena& arena, const Device& device) {
  const Crystals crystals(s, arena);
  device.for_each(s.batch.size, s.cell_count, MakeLattices{crystals});
  device.for_each(s.batch.size, s.point_count, WrapPoints{crystals});
  device.images(crystals, build_trees<double, 3>(crystals.wrapped_search(), arena, device));
}

template <class Device>
void run_search(const Search& s, Arena arena, const Device& device) {
  if (s.batch.size == 0) return;
  if (s.task == Search::Task::kImages) return find_images(s, arena, device);
  with_point_type(s, [&](auto real, auto axes) {
    using Real = decltype(real);
    constexpr int kDim = decltype(axes)::value;
    if (s.task == Search::Task::kOrder) {
      const auto* records = sorted_records<Real, kDim>(s, arena, device);
      return device.for_each(s.batch.size, s.point_count, WriteOrder<Real, kDim>{s, records});
    }
    const bool samples = s.task == Search::Task::kSample;
    const auto queries_beside = [&](const Cloud<Real>& clouds) {
      return s.has_queries ? copy_points<Real>(s, true, clouds.axes, arena, device) : clouds;
    };
    if (!s.use_tree()) {
      const auto clouds = copy_points<Real>(s, false, larger(s.dim, 3), arena, device);
      if (samples) return device.sample(s, clouds, SampleState<Real>(arena, s, clouds.pitch));
      const Cloud<Real> queries = queries_beside(clouds);
      Scanned<Real> scanned = {clouds};
      if constexpr (Device::kHasFilter) {
        if (const auto filter = Filter<Real>::if_wanted(s, clouds, queries, arena))
          scanned.is_left = device.filter(*filter);
      }
      return answer_queries(s, scanned, clouds, queries, device);
    }
    const auto trees = build_trees<Real, kDim>(s, arena, device);
    if (samples) return device.sample(s, trees, SampleState<Real>(arena, s, trees.cloud.pitch));
    const Cloud<Real> queries = queries_beside(trees.cloud);
    const int sets = s.has_queries ? s.batch.size : s.clouds;
    const Located<Real, kDim> located = {
        trees, arena.take<Home>(int64_t{sets} * s.query_count),
        arena.take<bool>(int64_t{s.clouds} * trees.cloud.pitch / kFan)};
    device.for_each(sets, s.query_count, FindHomes<Real, kDim>{s, located, queries});
    answer_queries(s, located, trees, queries, device);
  });
}

}  // namespace jaxknn
