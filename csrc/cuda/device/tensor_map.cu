#include <cuda.h>

#include "common/portable.h"
#include "cuda/device/launch.cuh"
#include "cuda/device/tensor_map.h"

namespace jaxknn::gpu {
namespace {

// Linking to the driver would keep the module from importing without one.
auto find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault));
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
  if (!function) throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

TensorMap make_tensor_map(const MapShape& shape) {
  static const auto encode = find_encoder();
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kMapAxes, shape.data, shape.lengths,
             shape.byte_strides + 1, shape.spans, shape.steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("CUDA refused a tensor map, with code " + std::to_string(status));
  return bit_cast<TensorMap>(map);
}

}  // namespace jaxknn::gpu
