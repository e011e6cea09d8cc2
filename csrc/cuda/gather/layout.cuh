// How one head's row of features is spread over a few lanes of a warp.
#pragma once

#include "common/problem.h"
#include "cuda/device/element.cuh"

namespace jaxknn::gpu {

// The lanes that work on one (token, head).
struct Lanes {
  int count;  // a power of two, up to a warp
  int index;  // this lane among them
  // A row too long for a warp's registers is cut into head-dim splits. A block writes one head-dim
  // split of each result, and computes whole dot products.
  int dim_splits;
  int dim_split;
  bool fill_rows;  // whether `load_filled` stays inside a row

  __device__ bool leads() const { return index == 0 && dim_split == 0; }
};

// What a build of the fused kernels adds to a dot product: see pair_terms.cuh.
enum class TermKind { kNone, kRows, kAdditive, kAny, kColumns };

// A lane holds kChunks chunks of a row: kChunkBytes aligned bytes each, which may be one element.
// A row takes kMinLanes to kMaxLanes lanes, which gather kInFlight rows at a time.
template <class T, int kBytesOfChunk, int kChunkCount, int kFewestLanes, int kMostLanes,
          int kRowsInFlight, bool kHasDimSplits = false>
struct Layout {
  using General = Layout;
  using Element = T;
  using Real = RealOf<T>;
  static constexpr int kChunkBytes = kBytesOfChunk, kChunkWords = kChunkBytes / 4;
  static constexpr bool kPacked = kChunkBytes > sizeof(T);
  static constexpr bool kDimSplits = kHasDimSplits;
  static constexpr int kChunks = kChunkCount;
  static constexpr int kMinLanes = kFewestLanes, kMaxLanes = kMostLanes;
  static constexpr int kInFlight = kRowsInFlight;
  static constexpr int kChunkSize = kChunkBytes / sizeof(T);
  static constexpr int kLaneBytes = kChunks * kChunkBytes;
  static constexpr int kSize = kChunks * kChunkSize;
  // Each load of kMinLanes adjacent lanes covers adjacent columns.
  static constexpr int kChunkStride = kMinLanes * kChunkSize;

  static constexpr TermKind kTerms = TermKind::kNone;
  static constexpr Options kOption = Options::kNone;  // what the plain build has

  // Only the common layouts have a build for plain problems.
  static constexpr bool kHasPlain = kPacked && !kDimSplits && kMinLanes >= 4;
  // Small chunks are for odd lengths, and guarding one of them costs little.
  static constexpr bool kGuardsLastChunk = kPacked && kChunkBytes == 8 && kChunks > 1;

  static constexpr bool kIsWide = kLaneBytes > 32;
  // A kernel's limit, given what it takes with 16 bytes in each lane, and with over 32.
  static constexpr int registers(int lean = 128, int wide = 168) {
    return kIsWide ? wide : kLaneBytes > 16 ? 128 : lean;
  }

  static_assert(!kPacked || sizeof(T) <= 4, "a word holds whole elements");
  static_assert(kInFlight <= kMinLanes && kInFlight <= 4, "each link in flight has a lane");

  // The count of lanes and head-dim splits for rows of so many elements.
  static Lanes lanes(int longest, int shortest = 0) {
    const int needed = ceil_div(longest, kSize);
    Lanes result = {kMinLanes, 0, ceil_div(needed, kMaxLanes), 0, false};
    while (result.count < smaller(needed, kMaxLanes)) result.count *= 2;
    result.fill_rows =
        shortest >= result.dim_splits * result.count * kSize - kGuardsLastChunk * kChunkStride;
    return result;
  }

  __device__ static int first_column(const Lanes& lanes) {
    const unsigned lane = lanes.index + (kDimSplits ? lanes.dim_split * lanes.count : 0);
    return lane / kMinLanes * kMinLanes * kSize + lane % kMinLanes * kChunkSize;
  }
};

// `General` is the layout of the general build. It must give each score the same bits.
template <class L, Options kOnlyOption>
struct WithOption : L {
  using General = L;
  static constexpr Options kOption = kOnlyOption;
};

template <class L, TermKind kKind, class GeneralLayout = void>
struct WithTerms : L {
  using General = std::conditional_t<std::is_void_v<GeneralLayout>, WithTerms, GeneralLayout>;
  static constexpr TermKind kTerms = kKind;
  static constexpr Options kOption = Options::kPairTerms;
  static constexpr bool kHasPlain = kKind != TermKind::kAny;
  static constexpr int registers(int = 0) {
    return kKind == TermKind::kAny || L::kChunks > 1 ? 168 : 128;
  }
};

// For kernels in which each thread goes alone.
template <class T, int kBytes>
using OneChunk = Layout<T, kBytes, 1, 1, 1, 1>;

// One lane's part of a row, as stored.
template <class L>
struct Fragment {
  using T = typename L::Element;
  std::conditional_t<L::kPacked, WordsOf<L::kChunkBytes>, T> chunk[L::kChunks];

  JAXKNN_DEVICE uint32_t word(int i) const {
    return chunk[i / L::kChunkWords].word[i % L::kChunkWords];
  }

  JAXKNN_DEVICE typename L::Real operator[](int i) const {
    if constexpr (!L::kPacked) {
      return widen(chunk[i]);
    } else if constexpr (sizeof(T) == 2) {
      return unpack(T{}, word(i / 2), i % 2);
    } else {
      return bit_cast<float>(word(i));
    }
  }
};

// One lane's part of a weighted sum of rows.
template <class L>
struct Sum {
  using Real = typename L::Real;
  Real element[L::kSize] = {};

  JAXKNN_DEVICE void add(Real weight, const Fragment<L>& row) {
#pragma unroll
    for (int i = 0; i < L::kSize; ++i) element[i] += weight * row[i];
  }

  JAXKNN_DEVICE void scale(Real factor) {
#pragma unroll
    for (int i = 0; i < L::kSize; ++i) element[i] *= factor;
  }

  JAXKNN_DEVICE void take_away(Real factor, const Sum& other) {
#pragma unroll
    for (int i = 0; i < L::kSize; ++i) element[i] -= factor * other.element[i];
  }

  // From a row of `dim` numbers.
  JAXKNN_DEVICE void load(const Real* row, int dim, int first) {
#pragma unroll
    for (int i = 0; i < L::kSize; ++i) {
      const int chunk = first + i / L::kChunkSize * L::kChunkStride;
      element[i] = chunk < dim ? row[chunk + i % L::kChunkSize] : 0;
    }
  }

  // Unrounded, into a row of `dim` numbers.
  JAXKNN_DEVICE void store(Real* row, int dim, const Lanes& lanes) const {
    const int first = L::first_column(lanes);
#pragma unroll
    for (int i = 0; i < L::kSize; ++i) {
      const int chunk = first + i / L::kChunkSize * L::kChunkStride;
      if (chunk < dim) row[chunk + i % L::kChunkSize] = element[i];
    }
  }
};

// One lane's columns of one head, in an array of [tokens, heads, dim].
template <class L>
class Rows {
 public:
  using T = typename L::Element;

  JAXKNN_DEVICE Rows(T* array, int head, int stride, int dim, const Lanes& lanes)
      : first_(reinterpret_cast<char*>(array + (head * dim + L::first_column(lanes)))),
        stride_(stride),
        columns_left_(dim - L::first_column(lanes)) {}

  // For rows that an inner loop reads: the same columns, of this head or a later one.
  JAXKNN_DEVICE Rows hot(int elements_later = 0) const {
    Rows result = *this;
    result.first_ = kept(first_ + elements_later * sizeof(T));
    return result;
  }

  // Zeros stand in for a negative token and for columns past the end: neither is read.
  template <bool kMayBeEmpty = true>
  JAXKNN_DEVICE Fragment<L> load(int token, int column_shift = 0) const {
    Fragment<L> fragment = {};
#pragma unroll
    for (int c = 0; c < L::kChunks; ++c) {
      const T* chunk = address(token, c) + column_shift;
      if ((!kMayBeEmpty || token >= 0) && c * L::kChunkStride + column_shift < columns_left_)
        fragment.chunk[c] = read(chunk);
    }
    return fragment;
  }

  // For a real token, whose row fills the lanes.
  JAXKNN_DEVICE Fragment<L> load_filled(int token) const {
    Fragment<L> fragment = {};
#pragma unroll
    for (int c = 0; c < L::kChunks; ++c) {
      const T* chunk = address(token, c);
      if (!L::kGuardsLastChunk || c < L::kChunks - 1 || c * L::kChunkStride < columns_left_)
        fragment.chunk[c] = read(chunk);
    }
    return fragment;
  }

  // For a row that this thread will write, which the other loads must not read.
  JAXKNN_DEVICE Fragment<L> load_to_change(int token) const {
    static_assert(L::kChunks == 1);
    return *reinterpret_cast<const Fragment<L>*>(address(token, 0));
  }

  JAXKNN_DEVICE void store(int token, const Sum<L>& sum) const {
#pragma unroll
    for (int c = 0; c < L::kChunks; ++c) {
      if (c * L::kChunkStride >= columns_left_) continue;
      const auto* element = sum.element + c * L::kChunkSize;
      if constexpr (L::kPacked) {
        WordsOf<L::kChunkBytes> words;
#pragma unroll
        for (int w = 0; w < L::kChunkWords; ++w) {
          if constexpr (sizeof(T) == 2) {
            words.word[w] = pack(T{}, element[2 * w], element[2 * w + 1]);
          } else {
            words.word[w] = bit_cast<uint32_t>(element[w]);
          }
        }
        store_words(address(token, c), words);
      } else {
        *address(token, c) = narrow<T>(*element);
      }
    }
  }

 private:
  JAXKNN_DEVICE T* address(int token, int c) const {
    return reinterpret_cast<T*>(advance(first_, token, stride_)) + c * L::kChunkStride;
  }

  JAXKNN_DEVICE static auto read(const T* chunk) {
    if constexpr (L::kPacked) {
      return load_words<L::kChunkBytes>(chunk);
    } else {
      return *chunk;
    }
  }

  char* first_;
  int stride_;
  int columns_left_;
};

}  // namespace jaxknn::gpu
