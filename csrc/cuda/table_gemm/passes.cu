// Many wide heads on one key head, as matrix products for each query, a chunk at a time:
//
//   forward    S = Q K^T,  P = softmax(logit(S)),  O = P V
//   backward   S,  dP = dO V^T,  P and dS,  dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO
//
// K and V are the rows of the query's slots, and dK and dV are partial gradients. Nothing is fused:
// a pair's few bytes in the workspace cost less than its products, whose operands and sums would
// not fit in registers together.
#include "cuda/device/launch.cuh"
#include "cuda/table_gemm/gemm.cuh"
#include "cuda/table_gemm/softmax.cuh"

namespace jaxknn::gpu {
namespace {

using Along = GemmOperand<false>;
using Across = GemmOperand<true>;

template <class T>
class ChunkPass {
 public:
  ChunkPass(const Problem& p, const Chunk& chunk, char* matrices, Stream stream)
      : p_(p),
        chunk_(chunk),
        group_(chunk.listing.group.value()),
        slots_(chunk.listing.block_slots()),
        problems_(chunk.entries * chunk.blocks.value() * chunk.key_heads.value()),
        free_(matrices),
        stream_(stream) {}

  void forward() {
    const Matrix scores = take(sizeof(float)), weights = take(sizeof(T));
    multiply<Along, Along>(heads(p_.query), keys(p_.key), scores, p_.dim, slots_);
    for_rows(weights_kernel<T>, {scores, {}, weights, {}});
    multiply<Along, Across>(weights, keys(p_.value), heads(p_.output), slots_, p_.value_dim);
  }

  void backward(const Problem& partial) {
    const PairMatrices x = {take(sizeof(float)), take(sizeof(float)), take(sizeof(T)),
                            take(sizeof(T))};
    multiply<Along, Along>(heads(p_.query), keys(p_.key), x.scores, p_.dim, slots_);
    multiply<Along, Along>(heads(p_.d_output), keys(p_.value), x.d_weights, p_.value_dim, slots_);
    for_rows(d_scores_kernel<T>, x);
    multiply<Along, Across>(x.d_scores, keys(p_.key), heads(p_.d_query), slots_, p_.dim, p_.scale);
    if (!p_.d_key) return;
    multiply<Across, Across>(x.d_scores, heads(p_.query), slots(partial.d_key), group_, p_.dim,
                             p_.scale);
    multiply<Across, Across>(x.weights, heads(p_.d_output), slots(partial.d_value), group_,
                             p_.value_dim);
  }

 private:
  Matrix heads(const Operand& array) const { return {array, Matrix::Rows::kHeads, group_}; }
  Matrix keys(const Operand& array) const { return {array, Matrix::Rows::kKeys, slots_}; }
  Matrix slots(const Operand& array) const { return {array, Matrix::Rows::kChunkSlots, slots_}; }

  Matrix take(int element_bytes) {
    const int bytes = static_cast<int>(Partials::matrix_columns(chunk_.listing) * element_bytes);
    const Operand array = {free_, 0, bytes};
    free_ += int64_t{problems_} * group_ * bytes;
    return {array, Matrix::Rows::kChunkHeads, group_};
  }

  template <class A, class B>
  void multiply(const Matrix& a, const Matrix& b, const Matrix& c, int depth, int columns,
                const Operand& factor = {}) const {
    const Gemm gemm = {a, b, c, depth, columns, factor, p_.leak_flag};
    const int64_t blocks = int64_t{problems_} * gemm.row_tiles.value() * gemm.column_tiles.value();
    launch(gemm_kernel<T, A, B>, Grid(blocks, 1, kGemmThreads, 2 * (A::kBytes + B::kBytes)),
           stream_, chunk_, gemm);
  }

  template <class Kernel>
  void for_rows(Kernel kernel, PairMatrices pairs) const {
    pairs.rows = problems_ * group_;
    launch(kernel, Grid(ceil_div(pairs.rows, kSoftmaxThreads / kWarpSize), 1, kSoftmaxThreads),
           stream_, p_, chunk_, pairs);
  }

  const Problem& p_;
  const Chunk& chunk_;
  const int group_, slots_, problems_;
  char* free_;
  const Stream stream_;
};

}  // namespace

void run_gemms(const AttentionTask& task, Stream stream) {
  const Listing listing(task);
  const Partials partials(listing, task.problem, task.pass, task.most_partials);
  Problem p = task.problem;
  p.make_heads_tokens();
  char* const matrices = task.partials.data + partials.bytes - partials.matrices_bytes;
  partials.for_each_chunk(listing, p.batch, [&](const Chunk& chunk) {
    const auto run = [&](auto element) {
      ChunkPass<decltype(element)> pass(p, chunk, matrices, stream);
      if (task.pass == Pass::kForward) return pass.forward();
      const Problem partial = partials.redirected(p, task.pass, task.partials.data);
      pass.backward(partial);
      if (p.d_key) add_up_pairs(p, partial, chunk, task.partials.data, stream);
    };
    p.dtype == DType::kFloat16 ? run(Float16{}) : run(BFloat16{});
  });
}

}  // namespace jaxknn::gpu
