// The levels of the radix sort that transposes tables, and its workspace.
#pragma once

#include "common/portable.h"

namespace jaxknn::gpu {

struct SortPlan {
  static constexpr int kThreads = 512;  // at most
  static constexpr int kRounds = 16;    // slots for each thread
  static constexpr int kLastBits = 10, kMostDigits = 2560;

  struct Level {
    int shift, digits;  // where its digit lies in a key, and how many values that has
    int segments;       // of a table
    int threads;
  };

  int count = 0;
  Level levels[3];
  int64_t table_counts = 0;  // room for one table's counts by (piece, digit)

  SortPlan(int pairs, int keys) {
    int upper_bits = 0;
    while (keys >> kLastBits >> upper_bits > 0) ++upper_bits;
    if (keys >> kLastBits >= kMostDigits) add(kLastBits + upper_bits / 2, pairs, keys);
    if (keys >= kMostDigits) add(kLastBits, pairs, keys);
    add(0, pairs, keys);
  }

  // Between the levels lie the keys and the slots, and with three levels the keys again.
  int arrays() const { return count == 1 ? 0 : count; }

  int64_t workspace_bytes(int64_t tables, int pairs) const {
    return sizeof(int) * tables * (table_counts + int64_t{arrays()} * pairs);
  }

 private:
  void add(int shift, int pairs, int keys) {
    const int above = count == 0 ? 0 : levels[count - 1].shift;
    const int digits = count == 0 ? (keys >> shift) + 1 : 1 << (above - shift);
    const int segments = count == 0 ? 1 : (keys >> above) + 1;
    // Enough for a segment of the mean size, and for going over the digits.
    const int warps = larger(pairs / segments / (32 * kRounds) + 1, ceil_div(digits, 256));
    const int threads = smaller(32 * warps, kThreads);
    table_counts = larger(table_counts, int64_t{2} * (pairs / (threads * kRounds)) * digits);
    levels[count++] = {shift, digits, segments, threads};
  }
};

}  // namespace jaxknn::gpu
