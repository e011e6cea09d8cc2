// The instruction sets that the kernels are compiled for. One is chosen at run time.
//
// Only `run` is compiled for the wider set, with everything inlined into it. Compiling whole files
// with -mavx2 would let the linker pick a wide copy of a shared inline function for narrow callers.
#pragma once

#include <atomic>

namespace jaxknn::cpu {

// NEON on Arm. On x86-64 it is SSE2, which too few processors need to be worth the time that
// inlining everything takes to compile.
struct Baseline {
  static constexpr int kVectorBytes = 16;

  template <class Body>
#ifndef __x86_64__
  __attribute__((flatten))
#endif
  static void run(Body body) {
    body();
  }
};

#ifdef __x86_64__
struct Avx2 {
  static constexpr int kVectorBytes = 32;

  static bool supported() {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }

  template <class Body>
  __attribute__((flatten, target("avx2,fma"))) static void run(Body body) {
    body();
  }
};

struct Avx512 {
  static constexpr int kVectorBytes = 64;

  static bool supported() { return __builtin_cpu_supports("avx512dq") && Avx2::supported(); }

  template <class Body>
  __attribute__((flatten, target("avx512f,avx512dq,fma"))) static void run(Body body) {
    body();
  }
};
#endif

inline std::atomic<int> vector_bytes_limit{1 << 10};

template <class Body>
auto with_target(Body body) {
#ifdef __x86_64__
  if (Avx2::supported() && Avx2::kVectorBytes <= vector_bytes_limit) return body(Avx2{});
#endif
  return body(Baseline{});
}

// For kernels that arithmetic bounds. Those that gather wait for memory at any width.
template <class Body>
auto with_widest_target(Body body) {
#ifdef __x86_64__
  if (Avx512::supported() && Avx512::kVectorBytes <= vector_bytes_limit) return body(Avx512{});
#endif
  return with_target(body);
}

}  // namespace jaxknn::cpu
