// Neighbors from the tree, of its own points. A warp takes a leaf, with a query in each lane, and
// visits every node that any of them needs.
//
// This is packet traversal: a node is skipped if the gap between its box and the leaf's exceeds
// every lane's worst distance. Each lane has a heap of its own in shared memory, so there is no
// barrier.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/search/descent.cuh"
#include "cuda/search/heap.cuh"

namespace jaxknn::gpu {

template <class Real, int kDim, bool kPlain>
class Packet {
 public:
  int within = 0;

  JAXKNN_DEVICE Packet(const Tree<Real, kDim>& layout, const Tree<Real, kDim>& tree,
                       const Query<Real, kDim, !kPlain>& query, const Home& home, uint32_t excluded,
                       Real limit, bool counts, Heaps<Real>& heaps)
      : layout_(layout),
        tree_(tree),
        query_(query),
        home_(home),
        excluded_(excluded),
        limit_(limit),
        counts_(!kPlain && counts),
        heaps_(heaps) {}

  // Gives up, and returns false, if the queries lie too far apart to share their way.
  JAXKNN_DEVICE bool search(int leaf) {
    const bool exists = home_.begin < home_.end;
    all_ = {static_cast<int>(warp_min(exists ? home_.begin : INT32_MAX)), warp_max(home_.end),
            leaf};
    if (all_.end == 0) return true;
#pragma unroll
    for (int a = 0; a < 2 * kDim; ++a) box_[a] = tree_.box(leaf)[a * kFan];
    // Where the curve jumps within a leaf, the leaves beside it hold points near both its ends.
    first_ = {larger((leaf - 1) * kFan, all_.begin), smaller((leaf + 2) * kFan, all_.end), leaf};
#pragma unroll 1
    for (int turn = 0; turn < 3; ++turn) {
      const int next = leaf + (turn == 2 ? -1 : turn);
      if (first_.overlaps(0, next)) visit_leaf(next);
    }
    visit<Tree<Real, kDim>::kMaxLevels - 1>(0);
    return patience_ > 0;
  }

 private:
  JAXKNN_DEVICE void visit_leaf(int leaf) {
    const Real* const points = tree_.cloud.template point<kDim>(leaf * kFan);
    const auto before = [&](int position) {
      return static_cast<uint32_t>((uint64_t{1} << clamp(position - leaf * kFan, 0, kFan)) - 1);
    };
    const uint32_t in_segment = before(home_.end) & ~before(home_.begin);
    uint32_t waiting = 0, in_reach = 0;
    constexpr int kAtOnce = 16 / sizeof(Real);
#pragma unroll
    for (int first = 0; first < kFan; first += kAtOnce) {
      Real squared[kAtOnce] = {};
#pragma unroll
      for (int a = 0; a < kDim; ++a) {
        const auto others = Adjacent<Real, kAtOnce>::from(points + a * kFan + first);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          squared[i] = add_axis<kPlain ? Ruler::kOpen : Ruler::kPeriodic>(
              squared[i], query_.at[a], others.at[i], query_.period[a]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (squared[i] <= heaps_.worst.squared) waiting |= 1u << (first + i);
        if (!kPlain && squared[i] <= limit_) in_reach |= 1u << (first + i);
      }
    }
    within += count_bits(in_reach & in_segment);
#pragma unroll 1
    for (waiting &= in_segment; waiting != 0; waiting &= waiting - 1) {
      const int i = lowest_bit(waiting);
      const uint32_t index = tree_.cloud.indices[leaf * kFan + i];
      const Real squared = query_.squared_to(points + i);
      if (index != excluded_) heaps_.offer({squared, index});
    }
    // Floats that are not negative are in the order of their bits, and rounding keeps an order.
    reach_ = warp_max(bit_cast<int>(static_cast<float>(counts_ ? limit_ : heaps_.worst.squared)));
    --patience_;
  }

  // Goes through the children, on `kLevel`, of one parent: those nearest the leaf's middle first.
  template <int kLevel>
  JAXKNN_DEVICE void visit(int parent) {
    // A level above the tree has one node, which is always visited.
    const bool exists = kLevel < 2 || kLevel < layout_.levels;
    const int family = layout_.starts[kLevel] + parent * kFan;
    uint32_t turn = ~0u;
    int near = 0;
    if (exists) {
      const int own = parent * kFan + lane_index();
      Real gaps = 0, from_middle = 0;
#pragma unroll
      for (int a = 0; a < kDim; ++a) {
        const Real* const box = tree_.box(family + lane_index());
        const Real low = box[a * kFan], high = box[(kDim + a) * kFan];
        const Real gap = greatest(greatest(low - box_[kDim + a], box_[a] - high), Real{0});
        const Real span = greatest(box_[kDim + a] - low, high - box_[a]);
        gaps = add_square(gaps, kPlain ? gap : shorter_way(gap, query_.period[a] - span));
        from_middle = add_square(from_middle, (low - box_[a]) + (high - box_[kDim + a]));
      }
      near = bit_cast<int>(static_cast<float>(gaps));
      if (all_.overlaps(kLevel, own) && !(kLevel == 0 && first_.overlaps(0, own)))
        turn = Prospect<Real>{{from_middle}}.turn(lane_index());
    }
#pragma unroll 1
    do {
      int child = 0;
      if (exists) {
        const uint32_t next = warp_min(near <= reach_ ? turn : ~0u);
        if (next == ~0u || patience_ <= 0) break;
        if (next == turn) turn = ~0u;
        child = next % kFan;
        const int item = parent * kFan + child;
        const auto own =
            Prospect<Real>::of_node(query_, home_, kLevel, item, tree_.box(family + child),
                                    tree_.lowest[family + child], limit_, counts_, INT32_MAX);
        // The first leaves are counted already, so no node above them may be counted whole.
        if (!warp_any(own.must_visit | (own.best < heaps_.worst) | first_.overlaps(kLevel, item))) {
          within += own.within;
          continue;
        }
      }
      if constexpr (kLevel == 0) {
        visit_leaf(parent * kFan + child);
      } else {
        visit<kLevel - 1>(parent * kFan + child);
      }
    } while (exists);
  }

  const Tree<Real, kDim>&layout_, &tree_;  // the batch's stays in constant memory
  const Query<Real, kDim, !kPlain> query_;
  const Home home_;
  const uint32_t excluded_;
  const Real limit_;
  const bool counts_;
  Heaps<Real>& heaps_;
  Home all_, first_;    // the positions of all lanes' segments, and those visited first
  Real box_[2 * kDim];  // of the queries
  int reach_;           // the bits of the largest squared distance that a lane still wants
  int patience_ = 128;  // in leaves; uniform points take about 50
};

template <class Real, int kDim, bool kPlain>
__global__ void __launch_bounds__(128, kPlain ? 7 : 4)
    packet_kernel(const __grid_constant__ Search s,
                  const __grid_constant__ Located<Real, kDim> located, const Divisor blocks) {
  int entry = blockIdx.x;
  const int warp = shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  const int leaf = blocks.divide(entry) * (blockDim.x / kWarpSize) + warp;
  const int count = smaller(s.query_count - leaf * kFan, kFan),
            position = leaf * kFan + lane_index();
  if (count <= 0) return;
  const Tree<Real, kDim> tree = located.trees[s.cloud_of(entry)];
  const Answer<Real> answer = {s, entry, tree.cloud.indices[position]};
  const Home home = lane_index() < count ? located.home(s, entry, position) : Home{};
  const Real limit = kPlain ? kInfinity<Real> : squared_limit<Real>(s, entry);
  Heaps<Real> heaps(shared_start() + warp * Heaps<Real>::bytes(s.width), s.width, limit,
                    home.begin < home.end);
  Packet<Real, kDim, kPlain> packet(
      located.trees, tree, {tree.cloud, position, kPlain ? Space<Real>() : Space<Real>(s, entry)},
      home, answer.excluded(), limit, static_cast<bool>(s.counts), heaps);
  const bool done = packet.search(leaf);
  if (lane_index() == 0) located.abandoned[int64_t{entry} * tree.cloud.pitch / kFan + leaf] = !done;
  if (!done) return;
  heaps.write(answer, count);
  if (!kPlain && lane_index() < count) answer.write_count(packet.within);
}

// Takes the queries of abandoned leaves one by one. A warp has one query of each of 32 leaves.
template <class Real, bool kPlain>
__global__ void __launch_bounds__(128)
    stragglers_kernel(const __grid_constant__ Search s,
                      const __grid_constant__ Located<Real, 3> located, const Divisor blocks) {
  int entry = blockIdx.x;
  const int warp = blocks.divide(entry) * (blockDim.x / kWarpSize) +
                   shuffle(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  const Cloud<Real>& queries = located.trees.cloud;
  const int leaves = queries.pitch / kFan, apart = ceil_div(leaves, kWarpSize);
  const int leaf = warp / kFan + lane_index() * apart, position = leaf * kFan + warp % kFan;
  uint32_t waiting = warp_ballot(warp / kFan < apart && position < s.query_count &&
                                 located.abandoned[int64_t{entry} * leaves + leaf]);
#pragma unroll 1
  for (; waiting != 0; waiting &= waiting - 1)
    descend<LaneSelection<Real>, kPlain>(s, located, queries, entry,
                                         shuffle(position, lowest_bit(waiting)));
}

template <bool kPlain, class Real>
void find_in_packets(const Search& s, const Located<Real, 3>& located, Stream stream) {
  constexpr int kWarps = 4;
  const auto run = [&](auto kernel, int warps, int warp_bytes) {
    const int blocks = ceil_div(warps, kWarps);
    launch(kernel, Grid(int64_t{s.batch.size} * blocks, 1, kWarps * kWarpSize, kWarps * warp_bytes),
           stream, s, located, Divisor(blocks));
  };
  const int leaves = located.trees.cloud.pitch / kFan;
  run(packet_kernel<Real, 3, kPlain>, leaves, Heaps<Real>::bytes(s.width));
  run(stragglers_kernel<Real, kPlain>, ceil_div(leaves, kWarpSize) * kFan, 0);
}

}  // namespace jaxknn::gpu
