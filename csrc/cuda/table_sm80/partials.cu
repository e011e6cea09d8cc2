// Adds up the partial results of partials.h, in a fixed order. A thread, or a few adjacent lanes,
// take 16 bytes of a result's row, and there is no barrier. A row's splits count times exp(their
// log-sum-exp - the row's).
#include "cuda/device/element.cuh"
#include "cuda/device/launch.cuh"
#include "cuda/gather/leaks.h"
#include "cuda/table_sm80/partials.h"

namespace jaxknn::gpu {
namespace {

constexpr int kThreads = 256, kInFlight = 8;

template <class T>
struct alignas(16) PieceSum {
  static constexpr int kSize = 16 / sizeof(T);
  struct Elements {
    T at[kSize];
  };
  float at[kSize] = {};

  JAXKNN_DEVICE void add(float weight, const Words& words) {
    const auto elements = bit_cast<Elements>(words);
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] += weight * widen(elements.at[i]);
  }

  // A partial result may overflow float16 where the sum does not. That too counts as a leak.
  JAXKNN_DEVICE void store(char* address, int* leak_flag) const {
    Elements elements;
    float probe = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      elements.at[i] = narrow<T>(at[i]), probe = fma(at[i], 0.0f, probe);
    if (probe != 0) *leak_flag = kLeakFlag;
    store_words(address, bit_cast<Words>(elements));
  }
};

// One or two arrays of results, side by side, and a thread's 16 bytes of them.
struct Pieces {
  Operand whole[2], partial[2];
  int rows, entries;
  int* leak_flag;

  Pieces(Pass pass, const Problem& p, const Problem& parts, int entries)
      : whole{p.d_key, p.d_value},
        partial{parts.d_key, parts.d_value},
        rows(p.keys),
        entries(entries),
        leak_flag(p.leak_flag) {
    if (pass == Pass::kForward) whole[0] = p.output, partial[0] = parts.output, rows = p.queries;
  }

  JAXKNN_PORTABLE int per_row() const { return (whole[0].token_bytes + whole[1].token_bytes) / 16; }
  JAXKNN_PORTABLE int64_t count() const { return int64_t{entries} * rows * per_row(); }
  Grid grid(int lanes = 1) const {
    return Grid(ceil_div<int64_t>(count() * lanes, kThreads), 1, kThreads);
  }

  struct Own {
    int entry, row, array, byte;
  };

  JAXKNN_DEVICE static int64_t index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
  JAXKNN_DEVICE Own at(int64_t piece) const {
    const int64_t row = piece / per_row();
    const int byte = (piece - row * per_row()) * 16, entry = row / rows;
    const bool second = byte >= whole[0].token_bytes;
    return {entry, static_cast<int>(row - int64_t{entry} * rows), second,
            byte - second * whole[0].token_bytes};
  }
  JAXKNN_DEVICE static char* in(const Operand& array, int entry, int row, int byte) {
    return advance(array.at<char>(entry), row, array.token_bytes) + byte;
  }
};

struct Statistics {
  Operand logsumexp, lse_lo;
};

// Many splits mean few rows, so adjacent lanes share out a piece's splits.
template <class T>
__global__ void __launch_bounds__(kThreads)
    splits_kernel(const __grid_constant__ Pieces pieces, const Statistics whole,
                  const Statistics partial, const int splits, const int lane_bits) {
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const int64_t piece = pieces.index() >> lane_bits;
  const auto [entry, row, array, byte] = pieces.at(smaller(piece, pieces.count() - 1));
  const bool is_softmax = static_cast<bool>(partial.logsumexp);
  const int first = entry * splits + lane, end = (entry + 1) * splits;
  RowSoftmax<Math, float> softmax = {kLowest<float>, 0};
  if (is_softmax) {
#pragma unroll 4
    for (int split = first; split < end; split += lanes)
      softmax.row_max = fmax(softmax.row_max, partial.logsumexp.at<float>(split)[row]);
    for (int mask = 1; mask < lanes; mask *= 2)
      softmax.row_max = fmax(softmax.row_max, shuffle_xor(softmax.row_max, mask));
  }
  PieceSum<T> sum;
#pragma unroll 4
  for (int split = first; split < end; split += lanes) {
    const Words words = load_words(pieces.in(pieces.partial[array], split, row, byte));
    const float weight = is_softmax
                             ? Math::exp(partial.logsumexp.at<float>(split)[row] - softmax.row_max,
                                         -partial.lse_lo.at<float>(split)[row])
                             : 1;
    softmax.row_sum += weight, sum.add(weight, words);
  }
#pragma unroll 1
  for (int mask = 1; mask < lanes; mask *= 2) {
    softmax.row_sum += shuffle_xor(softmax.row_sum, mask);
    for (float& x : sum.at) x += shuffle_xor(x, mask);
  }
  if (lane > 0 || piece >= pieces.count()) return;
  if (is_softmax) {
    for (float& x : sum.at) x *= softmax.normalizer();
    if (byte == 0) whole.logsumexp.at<float>(entry)[row] = softmax.logsumexp();
    if (byte == 0 && whole.lse_lo) whole.lse_lo.at<float>(entry)[row] = softmax.lse_lo();
  }
  sum.store(pieces.in(pieces.whole[array], entry, row, byte), pieces.leak_flag);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    pairs_kernel(const __grid_constant__ Pieces pieces, const __grid_constant__ Chunk chunk,
                 PieceSum<T>* const sums) {
  if (pieces.index() >= pieces.count()) return;
  const Pieces::Own own = pieces.at(pieces.index());
  const Listing& l = chunk.listing;
  const Batch& batch = chunk.batch;
  const Blocks& b = l.blocks;
  const int entry = chunk.first_entry + own.entry, head = own.row % l.key_heads;
  int block = own.row / l.key_heads;
  const int offset = b.key_block.divide(block);
  const Range range =
      b.table.ranges(Side::kKeys, batch, entry).of(block * b.lists.value() + l.list_of(head));
  const int* const order = b.table.key_order.at<const int>(batch, entry) + range.begin;

  // The order is stable, so a key's pairs in this chunk are consecutive.
  const int set_pairs = b.lists.value() * b.table.slots.value();
  const int first_pair = chunk.first_block * set_pairs, pairs = chunk.blocks.value() * set_pairs;
  const bool is_first = chunk.first_block == 0, is_last = first_pair + pairs == b.table.pairs;
  const auto position_of = [&](int low, int pair) {
    return first_where(low, range.size, [&](int at) { return order[at] >= pair; });
  };
  const int begin = is_first ? 0 : position_of(0, first_pair);
  const int end = is_last ? range.size : position_of(begin, first_pair + pairs);
  if (begin == end && !is_first && !is_last) return;

  PieceSum<T> sum;
  if (!is_first) sum = sums[pieces.index()];
#pragma unroll 1
  for (int left = end - begin; left > 0; left -= kInFlight) {
    int listed[kInFlight];
    Words rows[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) listed[i] = i < left ? order[end - left + i] : -1;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      int pair = static_cast<uint32_t>(listed[i]) - first_pair;
      if (!in_range(pair, pairs)) continue;
      const int slot = b.table.slots.divide(pair);
      const int set = own.entry * chunk.blocks.value() + b.lists.quotient(pair);
      const int row =
          (set * l.block_slots() + slot * b.key_block.value() + offset) * l.key_heads + head;
      rows[i] = load_words(pieces.in(pieces.partial[own.array], 0, row, own.byte));
    }
    PieceSum<T> run;  // a hub's long sum then rounds less often
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) run.add(1, rows[i]);
#pragma unroll
    for (int i = 0; i < run.kSize; ++i) sum.at[i] += run.at[i];
  }
  if (is_last) {
    sum.store(pieces.in(pieces.whole[own.array], entry, own.row, own.byte), pieces.leak_flag);
  } else {
    sums[pieces.index()] = sum;
  }
}

template <class Body>
void with_element(const Problem& p, Body body) {
  with_float_type(p.dtype, [&](auto element) {
    if constexpr (sizeof(element) <= 4) body(element);
  });
}

}  // namespace

Problem Partials::redirected(Problem p, Pass pass, char* workspace) const {
  char* free = workspace + sums_bytes;
  const auto move = [&](Operand& array, int token_bytes) {
    array = {free, int64_t{pass == Pass::kForward ? p.queries : p.keys} * token_bytes, token_bytes};
    free += rows * token_bytes;
  };
  const int bytes = size_of(p.dtype);
  if (pass == Pass::kForward) {
    move(p.output, p.value_dim * bytes);
    move(p.logsumexp, sizeof(float)), move(p.lse_lo, sizeof(float));
  } else {
    move(p.d_key, p.dim * bytes), move(p.d_value, p.value_dim * bytes);
  }
  return p;
}

void add_up_splits(Pass pass, const Problem& whole, const Problem& partial, int splits,
                   Stream stream) {
  const Pieces pieces(pass, whole, partial, whole.batch.size);
  const auto statistics = [&](const Problem& p) {
    return pass == Pass::kForward ? Statistics{p.logsumexp, p.lse_lo} : Statistics{};
  };
  int lane_bits = 0;
  while (4 << lane_bits < splits) ++lane_bits;
  with_element(whole, [&](auto element) {
    launch(splits_kernel<decltype(element)>, pieces.grid(1 << lane_bits), stream, pieces,
           statistics(whole), statistics(partial), splits, lane_bits);
  });
}

void add_up_pairs(const Problem& whole, const Problem& partial, const Chunk& chunk, char* workspace,
                  Stream stream) {
  const Pieces pieces(Pass::kBackward, whole, partial, chunk.entries);
  with_element(whole, [&](auto element) {
    using T = decltype(element);
    launch(pairs_kernel<T>, pieces.grid(), stream, pieces, chunk,
           reinterpret_cast<PieceSum<T>*>(workspace));
  });
}

}  // namespace jaxknn::gpu
