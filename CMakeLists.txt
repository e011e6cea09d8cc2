cmake_minimum_required(VERSION 3.26)
project(jaxknn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Sets `variable` to what a Python program prints.
function(ask_python variable program)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${program}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(JAXLIB_DIR "import jaxlib; print(jaxlib.__path__[0])")
ask_python(JAXLIB_VERSION "import jaxlib.version as v; print(v.__version__)")

# An isolated build finds the headers in a new folder each time. Copies, rewritten only when they
# differ, keep rebuilds incremental.
foreach(header api.h c_api.h ffi.h)
  configure_file("${JAXLIB_DIR}/include/xla/ffi/api/${header}" include/xla/ffi/api/${header}
                 COPYONLY)
endforeach()

file(GLOB DECODERS CONFIGURE_DEPENDS csrc/ffi/decode*.cc)
add_library(common STATIC ${DECODERS})
target_include_directories(common PUBLIC csrc)
target_include_directories(common SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}/include")
target_compile_options(common PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi>")

function(add_module name source kernels)
  # Without NOMINSIZE, nanobind compiles for size.
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${source})
  target_link_libraries(${name} PRIVATE ${kernels})
  target_compile_definitions(${name} PRIVATE JAXKNN_JAXLIB_VERSION="${JAXLIB_VERSION}")
  install(TARGETS ${name} LIBRARY DESTINATION jaxknn)
endfunction()

file(GLOB CPU_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cc)
add_library(cpu_kernels STATIC ${CPU_SOURCES})
target_link_libraries(cpu_kernels PUBLIC common)
# The search leaves its vectors to the compiler, and must round exactly as it is written.
set_source_files_properties(csrc/cpu/search.cc PROPERTIES COMPILE_OPTIONS
                            "-ftree-vectorize;-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
add_module(_cpu csrc/ffi/cpu_module.cc cpu_kernels)

include(cmake/FindNvcc.cmake)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  file(GLOB_RECURSE CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu csrc/cuda/*.cc)
  add_library(cuda_kernels STATIC ${CUDA_SOURCES})
  set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(cuda_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all;${CARD_OPTIONS}>")
  # CMake links the CUDA runtime statically, so the module imports with no driver.
  target_link_libraries(cuda_kernels PUBLIC common)
  add_module(_cuda csrc/ffi/cuda_module.cc cuda_kernels)
  string(REPLACE ";" " " ARCHITECTURES "${ARCHITECTURES}")
  target_compile_definitions(_cuda PRIVATE JAXKNN_CUDA_ARCHITECTURES="${ARCHITECTURES}")
endif()
