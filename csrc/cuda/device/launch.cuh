// Every call into the CUDA runtime. The emulator in tests/ replaces this file.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/device/grid.h"
#include "cuda/device/stream.h"

// Limits a kernel's registers. The newer attribute gives the better code.
#if CUDART_VERSION >= 12040
#define JAXKNN_REGISTERS(count) __maxnreg__(count)
#else
#define JAXKNN_REGISTERS(count) __launch_bounds__(threads_for(count), 1)
#endif

namespace jaxknn::gpu {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("CUDA failed: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". The kernels need compute capability 8.0 or newer, and a build that includes";
    message += " this device; implementation=\"reference\" runs on any device";
  }
  throw std::runtime_error(message);
}

inline DeviceInfo this_device() {
  int ordinal;
  DeviceInfo device;
  check(cudaGetDevice(&ordinal));
  check(cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal));
  check(cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                               ordinal));
  check(cudaDeviceGetAttribute(&device.l2_bytes, cudaDevAttrL2CacheSize, ordinal));
  return device;
}

// For a kernel of sm_90a. Even on that device, CUDA_FORCE_PTX_JIT takes it away.
template <class... Arguments>
bool runs_here(void (*kernel)(Arguments...)) {
  int device, major;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  if (major != 9) return false;
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), const Grid& grid, Stream stream,
            const Arguments&... arguments) {
  if (grid.empty()) return;
  if (grid.shared_bytes > 48 * 1024) {
    // Always the same value, so that launches from several threads cannot lower it for another.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               this_device().shared_bytes));
  }
  kernel<<<dim3(grid.x, grid.y), grid.threads, grid.shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace jaxknn::gpu
