# Builds the CUDA kernel source for the CPU, under AddressSanitizer.
cmake_minimum_required(VERSION 3.26)
project(emulator LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

set(CSRC "${CMAKE_CURRENT_SOURCE_DIR}/../../csrc")
include("${CSRC}/../cmake/CompilerCache.cmake")
include("${CSRC}/../cmake/Kernels.cmake")
choose_kernels(KERNELS KERNEL_FILES)
set_source_files_properties("${CUDA_FOLDER}/backend.cc" PROPERTIES COMPILE_DEFINITIONS
                            "${KERNEL_FILES}")
list(FILTER KERNELS EXCLUDE REGEX "/cuda/device/")
file(GLOB DECODERS CONFIGURE_DEPENDS "${CSRC}/ffi/decode*.cc" "${CSRC}/ffi/reader.cc")
set(CHECKED ${KERNELS} ${DECODERS} main.cc planted.cu)

add_executable(emulator fibers.cc hopper.cc ${CHECKED})
# The headers in include/ hide those of the same name in csrc/.
target_include_directories(emulator PRIVATE include . "${CSRC}")
target_compile_options(emulator PRIVATE -Og -g1 -Wno-psabi -U_FORTIFY_SOURCE)
# Stacks stay unchecked: the sanitizer cannot follow a switch between fibers.
set_source_files_properties(${CHECKED} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                            "-fsanitize=address;--param=asan-stack=0")
set_source_files_properties(hopper.cc PROPERTIES COMPILE_OPTIONS -O2)
target_link_options(emulator PRIVATE -fsanitize=address -static-libasan)

add_executable(window_links window_links.cc)
target_include_directories(window_links PRIVATE "${CSRC}")
