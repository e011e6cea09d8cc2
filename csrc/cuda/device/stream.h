// A CUDA stream, for files that do not include the CUDA runtime.
#pragma once

struct CUstream_st;

namespace jaxknn::gpu {

using Stream = CUstream_st*;

}  // namespace jaxknn::gpu
