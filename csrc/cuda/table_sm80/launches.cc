#include "cuda/table_sm80/launches.h"

namespace jaxknn::gpu {
namespace {

// Makes each (token, head) a token.
Problem with_flat_rows(Problem p) {
  p.split_tokens(p.key_heads);
  p.for_each_query_array([&](Operand& array) { array.token_bytes /= p.heads; });
  p.queries *= p.heads, p.heads = 1, p.group = Divisor(1);
  return p;
}

// Points the results at the workspace. A split is a batch entry of these arrays.
Problem with_partials(Problem p, Pass pass, char* free, int64_t all_rows) {
  const auto move = [&](Operand& array, int token_bytes) {
    const int64_t rows = pass == Pass::kForward ? p.queries : p.keys;
    array = {free, rows * token_bytes, token_bytes};
    free += all_rows * token_bytes;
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

// Takes as many warps as a set has rows for and a block has room for.
void choose_block(ListPlan& plan, const Problem& p, const ListKernel& kernel,
                  const DeviceInfo& device) {
  plan.dim_splits = ceil_div(larger(p.dim, p.value_dim), kernel.columns);
  plan.split_columns = kernel.columns;
  const int most = smaller(threads_for(kernel.registers) / kWarpSize / plan.dim_splits, 4);
  for (plan.warp_bits = 2;; --plan.warp_bits) {
    plan.warps = 1 << plan.warp_bits;
    const bool is_too_many = plan.warps > most || plan.warps * kPatchTokens >= 2 * plan.set_rows;
    if (plan.warps > 1 && is_too_many) continue;
    // Short stages leave room for more blocks, where each is a warp that waits for its own rows.
    const bool is_short = (plan.warps * plan.dim_splits == 1 && kernel.row_bytes > 256) ||
                          (plan.loader == Loader::kPairs && plan.span.value() <= kStepTokens);
    for (plan.stage_rows = is_short ? kStepTokens : kWarpSize; plan.stage_rows >= kStepTokens;
         plan.stage_rows /= 2) {
      plan.exchange_start = 2 * plan.stage_rows * kernel.row_bytes;
      plan.split_bytes = plan.exchange_start + kernel.has_dim_splits * plan.warps * kExchangeBytes;
      if (plan.dim_splits * plan.split_bytes <= device.shared_bytes) return;
    }
    if (plan.warps == 1) throw std::runtime_error("this device has too little shared memory");
  }
}

class Launcher {
 public:
  Launcher(const Listing& listing, const Sets& sets, Side side, const Problem& p,
           const ListKernel& kernel, const DeviceInfo& device)
      : plan{{}, listing, sets.loader, sets.rows}, kernel_(kernel) {
    const bool has_unions = sets.loader == Loader::kUnions;
    // A tile's heads share its union and their lines of memory. Blocks keep one head's keys in L2.
    (has_unions ? plan.fast_heads : plan.slow_heads) = Divisor(sets.heads);
    plan.sets = Divisor(sets.count);
    if (side == Side::kKeys) {
      plan.span = has_unions ? listing.group : Divisor(listing.block_rows());
    } else if (!has_unions) {
      plan.span = Divisor(listing.block_keys());
    }
    choose_block(plan, p, kernel, device);
    plan.parts = Divisor(ceil_div(sets.rows, plan.warps * kPatchTokens));
  }

  void operator()(const Problem& p, int entries) const {
    int64_t blocks = entries;
    for (const Divisor& digit :
         {plan.parts, plan.fast_heads, plan.sets, plan.splits, plan.slow_heads})
      blocks *= digit.value();
    kernel_.launch(Grid(blocks, 1, plan.dim_splits * plan.warps * kWarpSize,
                        plan.dim_splits * plan.split_bytes),
                   p, plan);
  }

  ListPlan plan;

 private:
  const ListKernel& kernel_;
};

}  // namespace

void launch_lists(const AttentionTask& task, const ListKernel (&kernels)[3],
                  const DeviceInfo& device, Stream stream) {
  const Listing listing(task);
  const Problem p = with_flat_rows(task.problem);
  const bool is_forward = task.pass == Pass::kForward;
  if (!is_forward) {
    const Sets sets(listing, Side::kQueries, false);
    Launcher(listing, sets, Side::kQueries, p, kernels[1], device)(p, p.batch.size);
    if (!p.d_key) return;
  }
  const Partials partials(listing, task.problem, task.pass, task.most_partials);
  const Side side = is_forward ? Side::kQueries : Side::kKeys;
  const Sets sets(listing, side, partials.chunk_blocks > 0);
  Launcher launch(listing, sets, side, p, kernels[is_forward ? 0 : 2], device);
  if (partials.bytes == 0) return launch(p, p.batch.size);

  ListPlan& plan = launch.plan;
  const Problem partial =
      with_partials(p, task.pass, task.partials.data + partials.sums_bytes, partials.rows);
  if (sets.loader != Loader::kPairs) {
    plan.splits = Divisor(partials.splits);
    launch(partial, p.batch.size);
    return add_up_splits(task.pass, p, partial, partials.splits, stream);
  }
  for (int64_t entry = 0; entry < p.batch.size; entry += partials.chunk_entries) {
    const int entries =
        static_cast<int>(smaller<int64_t>(partials.chunk_entries, p.batch.size - entry));
    for (int set = 0; set < sets.count; set += partials.chunk_blocks) {
      plan.first_entry = static_cast<int>(entry), plan.first_set = set;
      plan.sets = Divisor(smaller(partials.chunk_blocks, sets.count - set));
      launch(partial, entries);
      add_up_pairs(p, partial, plan, entries, reinterpret_cast<float*>(task.partials.data), stream);
    }
  }
}

}  // namespace jaxknn::gpu
