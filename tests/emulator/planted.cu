// A kernel with faults to switch on, to show that the emulator finds them.
#include "cuda/device/launch.cuh"
#include "cuda/device/ptx.cuh"
#include "ffi/call.h"

namespace jaxknn::gpu {

enum class Fault { kNone, kMissingBarrier, kSharedOverrun, kGlobalOverrun, kDivergentShuffle };

// Reverses each block's numbers through shared memory.
__global__ void reverse_kernel(const float* input, float* output, Fault fault) {
  float* staged = shared_memory<float>();
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  staged[threadIdx.x + (fault == Fault::kSharedOverrun)] = input[at];
  if (fault != Fault::kMissingBarrier) sync_block();
  if (fault == Fault::kDivergentShuffle && threadIdx.x % 2) shuffle(at, 0);
  output[at + (fault == Fault::kGlobalOverrun)] = staged[blockDim.x - 1 - threadIdx.x];
}

void run_planted(const Call& call) {
  const std::map<std::string, Fault> faults = {{"none", Fault::kNone},
                                               {"missing_barrier", Fault::kMissingBarrier},
                                               {"shared_overrun", Fault::kSharedOverrun},
                                               {"global_overrun", Fault::kGlobalOverrun},
                                               {"divergent_shuffle", Fault::kDivergentShuffle}};
  const Buffer& input = call.buffers.at("input");
  const int threads = input.shape[1];
  launch(reverse_kernel, Grid(input.shape[0], 1, threads, threads * sizeof(float)), nullptr,
         static_cast<const float*>(input.data), static_cast<float*>(call.buffers.at("output").data),
         faults.at(call.geometry));
}

}  // namespace jaxknn::gpu
