// Sends each work tile's tiles through the pipeline.
#pragma once

#include "cuda/device/column.cuh"
#include "cuda/window_sm90/tile_list.cuh"

namespace jaxknn::gpu {

template <class Kernel>
class PipelineLoader {
 public:
  JAXKNN_DEVICE PipelineLoader(const Problem& p, const Window& window, const TilePlan& plan)
      : p_(p), window_(window), plan_(plan) {}

  JAXKNN_DEVICE void run(const typename Kernel::List& list) {
    const WorkTiles<Kernel> all(p_, window_, plan_);
    all.for_each([&](const WorkTile& work) {
      // The shuffles show that all lanes agree.
      entry_ = shuffle(work.entry, 0), head_ = shuffle(work.head, 0);
      planes_[0] = shuffle(work.planes[0], 0), planes_[1] = shuffle(work.planes[1], 0);
      if constexpr (M::kGathers) {
        gather(TileList<Kernel>(p_, list, work));
      } else if constexpr (M::kIsWindow) {
        const int tiles = shuffle(work.layer * work.axes[plan_.stacked].tiles, 0);
#pragma unroll 1
        for (int first = 0; first < tiles; first += kWarpSize) {
          const Box box = box_at(work, all.corner_of(work, first + threadIdx.x % kWarpSize));
#pragma unroll 1
          for (int lane = 0; lane < smaller(tiles - first, kWarpSize); ++lane) send_box(box, lane);
        }
      } else {
        const TileList<Kernel> tiles(p_, list, work);
        const int own = work.axes[kAxes - 1].begin;
        const Interval shared = tiles.reach(own).within(tiles.reach(own + kSm90Block - 1));
        tiles.for_each([&](int first) {
          const bool is_whole = shared.begin <= first && shared.end - first >= Kernel::kWidth;
          send_box(box_at(work, {{0, 0, first}, is_whole ? Corner::kWhole : 0}), 0);
        });
      }
    });
    wait_for_copies();
  }

 private:
  using M = Memory<Kernel>;
  static constexpr Side kSide = Kernel::kSide, kOther = opposite(kSide);

  // What the copies of a tile need. Each lane works it out for one of the next tiles.
  struct Box {
    Corner corner;
    int index[kAxes];
    uint32_t token;
    uint32_t room;  // a byte's top bit gets set by a column's offset that is too large
  };

  JAXKNN_DEVICE Box box_at(const WorkTile& work, const Corner& corner) const {
    Box box = {corner};
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const WindowAxis& axis = window_.axes[a];
      const Line line = axis.whole(work.axes[a].group, work.axes[a].count);
      const int place =
          corner.place[a] - (M::kIsWindow ? axis.period_of(corner.place[a], line.count) : 0);
      box.index[a] = axis.index(kOther, line, place);
      box.token += window_.stored_part(kOther, line, a, place);
      box.room |= (128 - smaller(line.real(kOther).end - place, plan_.axes[a].tile.value()))
                  << 8 * a;
    }
    return box;
  }

  // Sends a tile for each head that the work tile meets. `fill(array, head, full)` starts the
  // copies to the cursor's stage.
  template <class Fill>
  JAXKNN_DEVICE void send(Fill fill) {
    auto& barriers = memory_.storage().pipeline;
    const int group = p_.group.value();
#pragma unroll 1
    for (int member = 0; member < (M::kByKey ? group : 1); ++member) {
      const int head = M::kByKey ? head_ * group + member : p_.group.quotient(head_);
#pragma unroll
      for (int array = 0; array < 2; ++array, cursor_.advance()) {
        const Shared full = shared_address(&barriers.full[cursor_.stage]);
        wait_for_phase(shared_address(&barriers.empty[cursor_.stage]), cursor_.parity ^ 1);
        fill(array, head, full);
        arrive(full);
      }
    }
  }

  // Sends the box that one lane has.
  JAXKNN_DEVICE void send_box(const Box& box, int lane) {
    const auto told = [&](auto own) { return M::kIsWindow ? shuffle(own, lane) : own; };
    const int index[kAxes] = {told(box.index[0]), told(box.index[1]), told(box.index[2])};
    auto& storage = memory_.storage();
    // For copies that are too small for TMA.
    const auto for_each_column = [&](Shared full, auto copy) {
      const uint32_t first = told(box.token), room = told(box.room);
#pragma unroll
      for (int run = 0; run < Kernel::kWidth; run += kWarpSize) {
        const uint32_t column = run + threadIdx.x % kWarpSize;
        if (run + kWarpSize > Kernel::kWidth && column >= Kernel::kWidth) continue;
        const ColumnPlace place = storage.columns[column];
        copy(column, first + place.token, ((place.offsets + room) & 0x808080) == 0);
      }
      expect_own_copies(full);
    };
    send([&](int array, int head, Shared full) {
      for_each_panel<typename M::Tile>(
          planes_[array], head, index, [&](int offset, const auto& at) {
            copy_box(memory_.tile(cursor_.stage) + offset, plan_.other[array].map, at,
                     plan_.tile_volume * M::Tile::kRowBytes, full);
          });
      if (array == 0 && static_cast<int>(threadIdx.x) % kWarpSize == lane)
        storage.corners[cursor_.stage] = box.corner;
      if (M::kIsWindow && array == 0 && plan_.has_labels) {
        const int* const labels = window_.mask(kSide, p_.batch, entry_).others;
        for_each_column(full, [&](uint32_t column, int token, bool exists) {
          const int place = column / 8 * 8 + column % 2 * 4 + column / 2 % 4;
          copy_or_clear<4>(shared_address(&storage.marks[cursor_.stage][0][place]), labels + token,
                           exists);
        });
      }
      if (M::kByKey && array == 1) {
        for_each_column(full, [&](int column, int query, bool exists) {
          send_terms(head, column, query, exists);
        });
      }
    });
  }

  // Each warp takes a quarter of a tile, and a lane follows one of those tokens.
  template <class List>
  JAXKNN_DEVICE void gather(const List& list) {
    using Tile = typename M::Tile;
    constexpr int kLanes = Kernel::kDim / 8, kAtOnce = kWarpSize / kLanes;
    constexpr int kRows = Kernel::kWidth / M::kPipelineWarps;
    const int lane = threadIdx.x % kWarpSize, others = M::kByKey ? p_.queries : p_.keys;
    const int at = lane % kLanes * 16, first = threadIdx.x / kWarpSize * kRows;
    const int column = first + lane % kRows;
    uint32_t item = column;
    int next = list.token(item);
#pragma unroll 1
    for (int left = list.count(); left > 0; --left, item += Kernel::kWidth) {
      const int own = in_range(next, others) ? next : -1;
      next = list.token(item + Kernel::kWidth);
      send([&](int array, int head, Shared full) {
        const Operand& from = plan_.other[array].array;
        const int bytes = 2 * (array == 0 ? p_.dim : p_.value_dim);
        char* const start = from.at<char>(p_.batch, entry_) + head * bytes + at;
        const Shared to = memory_.tile(cursor_.stage) + at / Tile::kRowBytes * Tile::kPanelBytes +
                          first * Tile::kRowBytes;
#pragma unroll 4
        for (int i = 0; i < kRows; i += kAtOnce) {
          const int row = i + lane / kLanes, token = shuffle(own, row);
          copy_or_clear(to + row * Tile::kRowBytes + (lane ^ row) % 8 * 16,
                        advance(start, larger(token, 0), from.token_bytes),
                        token >= 0 && at < bytes);
        }
        if (M::kByKey && array == 1 && lane < kRows) send_terms(head, column, own, own >= 0);
#pragma unroll
        for (int i = 0; i < kSm90Block / Unions::kWordBits && array == 0; i += kWarpSize / kRows) {
          const int word = i + lane / kRows;
          copy_or_clear<4>(shared_address(&memory_.storage().marks[cursor_.stage][word][column]),
                           list.mask(item, word), own >= 0);
        }
        expect_own_copies(full);
      });
    }
  }

  // A column with no query gets zeros.
  JAXKNN_DEVICE void send_terms(int head, int column, int query, bool exists) const {
    const Column terms(p_.row_terms.at<TileTerms>(entry_), head, p_.row_terms.token_bytes);
    auto& staged = memory_.storage().terms[cursor_.stage];
    copy_or_clear<8>(shared_address(&staged.exact[column]), &terms[query].exact, exists);
    copy_or_clear<8>(shared_address(&staged.usual[column]), &terms[query].usual, exists);
  }

  const Problem& p_;
  const Window& window_;
  const TilePlan& plan_;
  const M memory_;
  typename M::Cursor cursor_;
  int entry_, head_, planes_[2];  // of the work tile
};

}  // namespace jaxknn::gpu
