// Checks that a Table's or an Edges' arrays are still those that were sorted together.
//
// They are pytree leaves, so a program can replace one. A seal holds checksums of each array's
// chunks, from `of` in _neighborhoods/seals.py. After the kernels, any chunk that differs turns all
// results of its batch entry into NaN. Chunks are independent, so this takes one launch and no
// scratch.
#pragma once

#include "common/operand.h"

namespace jaxknn {

struct Seal {
  struct Array {
    Operand words;
    Operand checksums;  // [rows, chunks]
    uint32_t count;
    int row;
    const int* only_if = nullptr;  // on a GPU: whether any kernel has read it
  };

  int chunks = 0;
  Array arrays[8];  // those that the call has
  int array_count = 0;
  Operand results[14];
  int result_count = 0;
  Batch batch;

  // A part is a chunk of an array.
  JAXKNN_PORTABLE int parts() const { return array_count * chunks; }

  // The terms of one of `workers`. Together they add up to 0, modulo 2^32, if the part is intact.
  // A GPU needs `kAtOnce` loads in flight, also in a last round that is not full.
  template <int kAtOnce = 1>
  JAXKNN_PORTABLE uint32_t difference(int entry, int part, int worker, int workers) const {
    const Array& array = arrays[part / chunks];
    const uint32_t chunk = part % chunks, length = ceil_div<uint32_t>(array.count, chunks);
    const uint32_t end = smaller<uint32_t>((chunk + 1) * length, array.count);
    const uint32_t* const words = array.words.at<const uint32_t>(batch, entry);
    const uint32_t stored =
        array.checksums.at<const uint32_t>(batch, entry)[array.row * chunks + chunk];
    uint32_t sum = worker == 0 ? -stored : 0;
    for (int64_t first = chunk * length + worker; first < end; first += kAtOnce * workers) {
      uint32_t loaded[kAtOnce];
      const int left = static_cast<int>(end - first);
      for (int i = 0; i < kAtOnce; ++i)
        loaded[i] = i == 0 || i * workers < left ? words[first + i * workers] : 0;
      for (int i = 0; i < kAtOnce; ++i)
        sum += i == 0 || i * workers < left ? mixed(loaded[i], first + i * workers) : 0;
    }
    return sum;
  }

  // With all bits set, a float of any type is NaN.
  JAXKNN_PORTABLE void spoil(int entry, int worker, int workers) const {
    for (int i = 0; i < result_count; ++i) {
      uint16_t* const halves = results[i].at<uint16_t>(entry);
      for (int64_t at = worker; at < results[i].entry_bytes / 2; at += workers) halves[at] = 0xffff;
    }
  }

 private:
  JAXKNN_PORTABLE static uint32_t mixed(uint32_t word, uint32_t position) {
    return scramble(word + (position + 1) * kGoldenRatio);
  }
};

}  // namespace jaxknn
