// Shares the steps of a search out among threads.
#include <cfenv>

#include "cpu/backend.h"
#include "cpu/neighbors.h"
#include "cpu/sample.h"
#include "cpu/targets.h"

namespace jaxknn::cpu {
namespace {

// XLA's threads flush subnormal numbers to zero, which the GPU does not.
class ExactArithmetic {
 public:
  ExactArithmetic() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~ExactArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

struct Device {
  static constexpr bool kHasFilter = false;

  const Workers& workers;

  // Calls `body(cloud, begin, end)` on runs of up to `length` of each cloud's items.
  template <class Body>
  void in_runs(int clouds, int count, int length, Body body) const {
    if (count == 0) return;
    const int64_t runs = ceil_div(count, length), per_task = larger(length / count, 1);
    workers.run(ceil_div(clouds * runs, per_task), [&](int64_t task) {
      const ExactArithmetic exact;
      for (int64_t i = task * per_task; i < smaller((task + 1) * per_task, clouds * runs); ++i) {
        const int begin = static_cast<int>(i % runs) * length;
        body(static_cast<int>(i / runs), begin, begin + smaller(length, count - begin));
      }
    });
  }

  template <class Body>
  void for_each(int clouds, int count, const Body& body) const {
    in_runs(clouds, count, 4096, [&](int cloud, int begin, int end) {
      for (int i = begin; i < end; ++i) body(cloud, i);
    });
  }

  template <class Real, int kDim>
  void build(const Tree<Real, kDim>& trees, int clouds, int level) const {
    for_each(clouds, trees.size(level), [&](int cloud, int item) {
      const Tree<Real, kDim> tree = trees[cloud];
      typename Tree<Real, kDim>::Bounds bounds;
      for (int i = 0; i < kFan; ++i) bounds.join(tree.child_bounds(level, item * kFan + i));
      tree.set_bounds(level, item, bounds);
    });
  }

  // Sorts runs, and then merges them in rounds.
  template <class Item>
  void sort(Item* items, Item* spare, int clouds, int count) const {
    int length = larger(ceil_div(count, ceil_div(workers.threads(), clouds)), 4096);
    in_runs(clouds, count, length, [&](int64_t cloud, int begin, int end) {
      std::sort(items + cloud * count + begin, items + cloud * count + end);
    });
    for (; length < count; length *= 2) {
      in_runs(clouds, count, 2 * length, [&](int64_t cloud, int begin, int end) {
        Item *const first = items + cloud * count + begin, *const last = first + (end - begin);
        Item* const middle = first + smaller(length, end - begin);
        Item* const merged = spare + (first - items);
        std::copy(merged, std::merge(first, middle, middle, last, merged), first);
      });
    }
  }

  template <class Points, class Real>
  void neighbors(const Search& s, const Points& points, const Cloud<Real>& queries) const {
    in_runs(s.batch.size, s.query_count, s.use_tree() ? 256 : 32,
            [&](int entry, int begin, int end) {
              with_target([&](auto target) {
                target.run([&] {
                  find_neighbors(s, entry, points, queries[s.queries_of(entry)], begin, end);
                });
              });
            });
  }

  void images(const Crystals& crystals, const Tree<double, 3>& trees) const {
    in_runs(crystals.s.batch.size, crystals.s.point_count, 64, [&](int entry, int begin, int end) {
      with_target([&](auto target) {
        target.run([&] { find_images(crystals, trees, entry, begin, end); });
      });
    });
  }

  template <class Points, class Real>
  void sample(const Search& s, const Points& points, const SampleState<Real>& states) const {
    in_runs(s.batch.size, states.runs, 1, [&](int entry, int number, int) {
      const SampleRun run(s, entry, number);
      if (run.begin == run.end) return;
      with_target([&](auto target) {
        target.run([&] {
          const Points own = points[s.cloud_of(entry)];
          cpu::sample<false>(s, entry, run, own, states.of(entry, number));
          const auto any = [](bool found) { return found; };
          if (left_range(s, entry, run, cloud_of(own), run.positions_in(cloud_of(own)), 0, 1, any))
            cpu::sample<true>(s, entry, run, own, states.of(entry, number));
        });
      });
    });
  }
};

}  // namespace

Choice Backend::search(const Search& s, const Arena& arena) const {
  run_search(s, arena, Device{workers});
  return s.method;
}

}  // namespace jaxknn::cpu
