// The scores of short rows on edges, with a thread for each (edge, head). Reading the query again
// for every edge costs less than walking rows of uneven length.
//
// s = query[receiver] . key[sender]. Threads exchange nothing.
#include "cuda/backend.h"
#include "cuda/choice.h"
#include "cuda/device/launch.cuh"
#include "cuda/gather/dots.cuh"

namespace jaxknn::gpu {
namespace {

constexpr int kThreads = 256;

template <class T, int kBytes>
__global__ void __launch_bounds__(kThreads)
    short_scores_kernel(const __grid_constant__ Problem p, const __grid_constant__ Edges edges,
                        const Divisor heads, const Divisor blocks) {
  using Chunk = Fragment<OneChunk<T, kBytes>>;
  int entry = blockIdx.x;
  const int item = blocks.divide(entry) * kThreads + threadIdx.x;
  int edge = item;
  const int head = heads.divide(edge), bytes = p.dim * sizeof(T);
  if (edge >= edges.pairs) return;
  const int receiver = edges.receivers.at<const int>(p.batch, entry)[edge];
  const int sender = edges.senders.at<const int>(p.batch, entry)[edge];
  float score = 0;
  if (in_range(receiver, p.queries) && in_range(sender, p.keys)) {
    const auto row = [&](const Operand& array, int token, int at_head) {
      return advance(array.at<char>(p.batch, entry) + at_head * bytes, token, array.token_bytes);
    };
    const char* const query = row(p.query, receiver, head);
    const char* const key = row(p.key, sender, p.group.quotient(head));
#pragma unroll
    for (int at = 0; at < kShortScoreBytes && at < bytes; at += kBytes) {
      score += lane_dot<Product>(Chunk{load_words<kBytes>(query + at)},
                                 Chunk{load_words<kBytes>(key + at)});
    }
  }
  p.pairs.at<float>(entry)[item] = score;
}

}  // namespace

void run_short_scores(const Problem& p, const Edges& edges, Stream stream) {
  const int blocks = ceil_div(edges.pairs * p.heads, kThreads);
  with_float_type(p.dtype, [&](auto element) {
    if constexpr (sizeof element <= 4) {
      using T = decltype(element);
      launch(p.alignment == 16 ? short_scores_kernel<T, 16> : short_scores_kernel<T, 8>,
             Grid(int64_t{p.batch.size} * blocks, 1, kThreads), stream, p, edges, Divisor(p.heads),
             Divisor(blocks));
    }
  });
}

}  // namespace jaxknn::gpu
