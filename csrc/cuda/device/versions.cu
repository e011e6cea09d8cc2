#include <cuda_runtime.h>

#include "cuda/backend.h"

namespace jaxknn::gpu {

int toolkit_version() { return CUDART_VERSION; }

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

}  // namespace jaxknn::gpu
