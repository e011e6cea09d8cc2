#include "cuda/table_sm80/launches.h"

#include "cuda/table_sm80/partials.h"

namespace jaxknn::gpu {
namespace {

// Takes as many warps as a set has rows for and a block has room for.
void choose_block(ListPlan& plan, const Problem& p, const ListKernel& kernel,
                  const DeviceInfo& device) {
  plan.dim_splits = ceil_div(larger(p.dim, p.value_dim), kernel.columns);
  plan.split_columns = kernel.columns;
  const int most = threads_for(kernel.registers) / kWarpSize / plan.dim_splits;
  for (plan.warp_bits = plan.loader == Loader::kUnions ? 3 : 2;; --plan.warp_bits) {
    plan.warps = 1 << plan.warp_bits;
    const bool is_too_many = plan.warps > most || plan.warps * kPatchTokens >= 2 * plan.set_rows;
    if (plan.warps > 1 && is_too_many) continue;
    // Two head-dim splits fill a multiprocessor better as three small blocks than as one large.
    if (plan.dim_splits == 2 && most % plan.warps != 0) continue;
    // Short stages leave room for more blocks, where each warp waits for rows of its own.
    const bool is_short = (plan.warps == 1 && kernel.row_bytes > 256) ||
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

  int64_t blocks(int entries) const {
    int64_t count = entries;
    for (const Divisor& digit :
         {plan.parts, plan.fast_heads, plan.sets, plan.splits, plan.slow_heads})
      count *= digit.value();
    return count;
  }

  void operator()(const Problem& p, int entries) const {
    const int splits = plan.dim_splits * plan.list_splits;
    kernel_.launch(
        Grid(blocks(entries), 1, splits * plan.warps * kWarpSize, splits * plan.split_bytes), p,
        plan);
  }

  ListPlan plan;

 private:
  const ListKernel& kernel_;
};

// Splits the lists if they are long, and too few to keep the device busy.
void launch_by_query(const Listing& listing, const Problem& p, const ListKernels& kernels,
                     const DeviceInfo& device) {
  constexpr int kLeastRows = 64;  // of a split
  const Sets sets(listing, Side::kQueries, false);
  if (const auto& kernel = kernels.by_query_in_splits; kernel && sets.loader == Loader::kBlocks) {
    Launcher launch(listing, sets, Side::kQueries, p, *kernel, device);
    ListPlan& plan = launch.plan;
    const int most = smaller(threads_for(kernel->registers) / kWarpSize / plan.warps,
                             device.shared_bytes / plan.split_bytes);
    plan.list_splits = static_cast<int>(smaller<int64_t>(most, sets.listed / kLeastRows));
    const bool are_few =
        2 * launch.blocks(p.batch.size) <= plan.list_splits * device.multiprocessors;
    if (plan.list_splits > 1 && are_few) return launch(p, p.batch.size);
  }
  Launcher(listing, sets, Side::kQueries, p, kernels.by_query, device)(p, p.batch.size);
}

}  // namespace

void launch_lists(const AttentionTask& task, const ListKernels& kernels, const DeviceInfo& device,
                  Stream stream) {
  const Listing listing(task);
  Problem p = task.problem;
  p.make_heads_tokens();
  const bool is_forward = task.pass == Pass::kForward;
  if (!is_forward) {
    launch_by_query(listing, p, kernels, device);
    if (!p.d_key) return;
  }
  const Partials partials(listing, task.problem, task.pass, task.most_partials);
  const Side side = is_forward ? Side::kQueries : Side::kKeys;
  const Sets sets(listing, side, partials.chunk_blocks > 0);
  Launcher launch(listing, sets, side, p, is_forward ? kernels.forward : kernels.by_key, device);
  if (partials.bytes == 0) return launch(p, p.batch.size);

  ListPlan& plan = launch.plan;
  const Problem partial = partials.redirected(p, task.pass, task.partials.data);
  if (sets.loader != Loader::kPairs) {
    plan.splits = Divisor(partials.splits);
    launch(partial, p.batch.size);
    return add_up_splits(task.pass, p, partial, partials.splits, stream);
  }
  partials.for_each_chunk(listing, p.batch, [&](const Chunk& chunk) {
    plan.first_entry = chunk.first_entry, plan.first_set = chunk.first_block;
    plan.sets = chunk.blocks;
    launch(partial, chunk.entries);
    add_up_pairs(p, partial, chunk, task.partials.data, stream);
  });
}

}  // namespace jaxknn::gpu
