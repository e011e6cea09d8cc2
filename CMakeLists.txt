cmake_minimum_required(VERSION 3.26)
project(jaxknn LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "jaxknn needs GCC 11 or newer, or Clang, and found GCC "
                      "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to another compiler.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# It applies only to the host code that launches kernels, where -O3 costs an eighth of the build.
set(CMAKE_CUDA_FLAGS_RELEASE "-O1 -DNDEBUG")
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

include(cmake/CompilerCache.cmake)
include(cmake/FindNvcc.cmake)
include(cmake/Kernels.cmake)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  if(NOT 90 IN_LIST ARCHITECTURES)
    set(UNUSABLE window_sm90)
  endif()
  choose_kernels(CUDA_SOURCES KERNEL_FILES ${UNUSABLE})
endif()

# A build in a new environment clears the top folder's objects, but not a subdirectory's.
add_subdirectory(csrc)

function(add_module name source kernels)
  # Without NOMINSIZE, nanobind compiles for size.
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${source})
  target_link_libraries(${name} PRIVATE ${kernels})
  target_compile_definitions(${name} PRIVATE JAXKNN_JAXLIB_VERSION="${JAXLIB_VERSION}")
  install(TARGETS ${name} LIBRARY DESTINATION jaxknn)
endfunction()

add_module(_cpu csrc/ffi/cpu_module.cc cpu_kernels)
if(CMAKE_CUDA_COMPILER)
  add_module(_cuda csrc/ffi/cuda_module.cc cuda_kernels)
  string(REPLACE ";" " " ARCHITECTURES "${ARCHITECTURES}")
  target_compile_definitions(_cuda PRIVATE JAXKNN_CUDA_ARCHITECTURES="${ARCHITECTURES}")
endif()
