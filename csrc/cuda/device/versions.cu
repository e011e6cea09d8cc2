#include <cuda_runtime.h>

#include "cuda/device/versions.h"

namespace jaxknn::gpu {

int toolkit_version() { return CUDART_VERSION; }

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

}  // namespace jaxknn::gpu
