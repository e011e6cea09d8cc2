// Gathers a work tile's list into shared memory, and hands each warp the steps that its rows meet.
//
//   stage n       the warps work through it
//   stage n + 1   `cp.async` fills the other half of shared memory
//   stage n + 2   its items are on their way to registers
//
// Lane i of every warp follows row i of each stage, so no list passes through shared memory. A
// stage has one block barrier: after it, its copies have landed and no warp still reads the one
// before.
#pragma once

#include "cuda/mma/assignment.cuh"
#include "cuda/table_sm80/work_tile.cuh"

namespace jaxknn::gpu {

template <class T>
struct ListSource {
  HeadRows<T> first, second;
  const RowTail* tails;  // by key
};

struct ListStep {
  StepRows rows;
  uint32_t masks[4];  // of this lane's four listed rows, shifted down to its own
  Tile bias;          // zeros

  JAXKNN_DEVICE bool sees(int i) const { return masks[Tile::column(i)] & 1 << 8 * Tile::row(i); }
};

template <class T, int kDim, Side kSide>
class Pipeline {
 public:
  using Row = KvRow<T, kDim>;

  JAXKNN_DEVICE Pipeline(const ListPlan& plan, const WorkTile<kSide>& tile,
                         const DimSplit& dim_split)
      : plan_(plan),
        tile_(tile),
        dim_split_(dim_split),
        place_(tile.after({}, threadIdx.x & (plan.stage_rows - 1))),
        fetched_(tile.fetch(place_)) {}

  JAXKNN_DEVICE void start(const ListSource<T>& source) { send(source, dim_split_.memory); }

  // A row that meets nothing has no bit in any mask.
  template <class Body>
  JAXKNN_DEVICE void finish(const ListSource<T>& source, const bool (&)[2], Body body) {
    const int lane = threadIdx.x % kWarpSize;
    const Shared both = 2 * dim_split_.memory + plan_.stage_rows * Row::kBytes;
    StepRows rows = {
        static_cast<Shared>((lane / 16 * 8 + lane % 8) * Row::kBytes + lane / 8 % 2 * 16),
        static_cast<Shared>(lane % 16 * Row::kBytes + lane / 16 * 16)};
#pragma unroll
    for (int c = 0; c < 4; ++c) rows.columns[c] = column(c) * Row::kBytes;
#pragma unroll 1
    for (Shared stage = dim_split_.memory;; stage = both - stage) {
      const uint32_t mask = tile_.mask(listed_), met = warp_ballot(mask != 0);
      const bool has_more = warp_any(place_.item < tile_.items.size);
      wait_for_copies();
      sync_block();
      if (has_more) send(source, both - stage);
#pragma unroll 1
      for (int first = 0; first < plan_.stage_rows; first += kStepTokens) {
        if ((met >> first & 0xffff) == 0) continue;
        ListStep step = {rows.shifted(stage + first * Row::kBytes)};
#pragma unroll
        for (int c = 0; c < 4; ++c) step.masks[c] = shuffle(mask, first + column(c)) >> lane / 4;
        body(step);
      }
      if (!has_more) return;
    }
  }

 private:
  JAXKNN_DEVICE static int column(int c) { return c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }

  JAXKNN_DEVICE void send(const ListSource<T>& source, Shared stage) {
    constexpr int kLanes = Row::kTail / 16, kRows = kWarpSize / kLanes;
    listed_ = tile_.decode(fetched_, place_);
    place_ = tile_.after(place_, plan_.stage_rows), fetched_ = tile_.fetch(place_);
    const int lane = threadIdx.x % kWarpSize, at = lane % (kLanes / 2) * 16;
    const bool is_second = lane & kLanes / 2;
    char* const from = kept((is_second ? source.second.first : source.first.first) + at);
    const int stride = kept(is_second ? source.second.stride : source.first.stride);
    // No row's number is less, unless this lane's column lies past the end.
    const int least =
        kept(at < (is_second ? source.second.bytes : source.first.bytes) ? 0 : INT32_MAX);
    const int step = plan_.warps * kRows;
    int own = shuffle(dim_split_.warp(), 0) * kRows;
    const Shared to = kept(stage + lane / kLanes * Row::kBytes + lane % kLanes * 16);
    const auto copy_rows = [&](auto through_l1) {
      const auto copy = [&](int first, int row) {
        copy_or_clear<16, decltype(through_l1)::value>(
            to + first * Row::kBytes, advance(from, larger(row, 0), stride), row >= least);
      };
#pragma unroll 1
      for (; own + 3 * step < plan_.stage_rows; own += 4 * step) {
        int rows[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) rows[i] = shuffle(listed_.row, own + i * step + lane / kLanes);
#pragma unroll
        for (int i = 0; i < 4; ++i) copy(own + i * step, rows[i]);
      }
#pragma unroll 1
      for (; own < plan_.stage_rows; own += step)
        copy(own, shuffle(listed_.row, own + lane / kLanes));
    };
    // Many warps share each row of a union, whose copies are then better off without L1.
    plan_.loader == Loader::kUnions ? copy_rows(std::false_type()) : copy_rows(std::true_type());
    if (kSide == Side::kKeys && static_cast<int>(dim_split_.thread) < plan_.stage_rows) {
      copy_or_clear(stage + lane * Row::kBytes + Row::kTail, source.tails + larger(listed_.row, 0),
                    listed_.row >= 0);
    }
  }

  const ListPlan& plan_;
  const WorkTile<kSide>& tile_;
  const DimSplit& dim_split_;
  ListPlace place_;  // this lane's in the next stage to send for
  Fetched fetched_;
  ListedRow listed_;  // this lane's in the last one sent for
};

}  // namespace jaxknn::gpu
