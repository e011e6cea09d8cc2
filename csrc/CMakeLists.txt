# The kernels, as static libraries that know nothing of Python.

file(GLOB DECODERS CONFIGURE_DEPENDS ffi/decode*.cc ffi/reader.cc ffi/workspace.cc)
add_library(common STATIC ${DECODERS})
target_include_directories(common PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(common SYSTEM PUBLIC "${PROJECT_BINARY_DIR}/include")
target_compile_options(common PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi>")

file(GLOB CPU_SOURCES CONFIGURE_DEPENDS cpu/*.cc)
add_library(cpu_kernels STATIC ${CPU_SOURCES})
target_link_libraries(cpu_kernels PUBLIC common)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # Clang's `flatten` inlines only one level, which would leave the kernels outside their
  # instruction set (see cpu/targets.h). The other two make it compile as GCC does.
  target_compile_options(cpu_kernels PRIVATE "SHELL:-mllvm -inline-threshold=100000"
                                             -ffp-contract=fast -fno-slp-vectorize)
elseif(CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  target_compile_options(cpu_kernels PRIVATE -ftree-vectorize)  # later ones do so at -O2
endif()
set_source_files_properties(cpu/seal.cc PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
# The search leaves its vectors to the compiler, and must round exactly as it is written.
set_source_files_properties(cpu/search.cc PROPERTIES COMPILE_OPTIONS
                            "-ftree-vectorize;-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # It also joins its conditions without branches on purpose.
  set_property(SOURCE cpu/search.cc APPEND PROPERTY COMPILE_OPTIONS -Wno-bitwise-instead-of-logical)
endif()

if(CMAKE_CUDA_COMPILER)
  add_library(cuda_kernels STATIC ${CUDA_SOURCES})
  set_source_files_properties(cuda/backend.cc PROPERTIES COMPILE_DEFINITIONS "${KERNEL_FILES}")
  set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                                                CUDA_ARCHITECTURES OFF)
  target_compile_options(cuda_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
  foreach(source IN LISTS CUDA_SOURCES)
    if(source MATCHES "/window_sm90/[^/]*\\.cu$")
      set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS
                                  "-gencode=arch=compute_90a,code=sm_90a")
    elseif(source MATCHES "\\.cu$")
      set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS "${GENCODE_OPTIONS}")
    endif()
  endforeach()
  # CMake links the CUDA runtime statically, so the module imports with no driver.
  target_link_libraries(cuda_kernels PUBLIC common)
endif()
