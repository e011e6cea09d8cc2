# Sets CMAKE_CUDA_COMPILER, ARCHITECTURES and their GENCODE_OPTIONS from the environment.
#
# JAXKNN_CUDA: unset builds CUDA if nvcc is found, 0 skips it, 1 insists and uses nvcc from PyPI.
# JAXKNN_CUDA_ARCHITECTURES: the GPUs to compile for, in place of "80;90".

set(wanted "$ENV{JAXKNN_CUDA}")
if(NOT wanted MATCHES "^[01]?$")
  message(FATAL_ERROR "JAXKNN_CUDA is '${wanted}'. Set it to 0 or 1, or leave it unset.")
endif()

if(wanted STREQUAL "0")
  set(CMAKE_CUDA_COMPILER "")
  return()
endif()

ask_python(PYPI_CUDA "import os, sys
roots = [os.path.join(p, 'nvidia', 'cu13') for p in sys.path]
print(next((r for r in roots if os.path.exists(os.path.join(r, 'bin', 'nvcc'))), ''))")
find_program(SYSTEM_NVCC NAMES "$ENV{CUDACXX}" nvcc
             PATHS "$ENV{CUDA_HOME}/bin" /usr/local/cuda/bin NO_CACHE)

set(system_version 0)
if(SYSTEM_NVCC)
  execute_process(COMMAND "${SYSTEM_NVCC}" --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9.]+)" _ "${banner}")
  set(system_version "${CMAKE_MATCH_1}")
endif()

if(wanted STREQUAL "1" AND PYPI_CUDA)
  set(CMAKE_CUDA_COMPILER "${PYPI_CUDA}/bin/nvcc")
  # nvcc looks for its libraries in lib64, and the wheels have lib.
  string(APPEND CMAKE_CUDA_FLAGS " -L${PYPI_CUDA}/lib")
  link_directories("${PYPI_CUDA}/lib")
elseif(system_version VERSION_GREATER_EQUAL 12.0)
  set(CMAKE_CUDA_COMPILER "${SYSTEM_NVCC}")
elseif(wanted STREQUAL "1")
  message(FATAL_ERROR "JAXKNN_CUDA=1, but there is no nvcc 12 or newer. Build with isolation, "
                      "which fetches it, or install 'cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]'.")
else()
  message(STATUS "No nvcc 12 or newer: building without CUDA. JAXKNN_CUDA=1 fetches it.")
  set(CMAKE_CUDA_COMPILER "")
endif()

set(ARCHITECTURES "$ENV{JAXKNN_CUDA_ARCHITECTURES}")
if(NOT ARCHITECTURES)
  set(ARCHITECTURES 80 90)
endif()
# All GPUs share one PTX, which shortens the build and serves newer GPUs too.
set(CMAKE_CUDA_ARCHITECTURES 80-virtual)
set(GENCODE_OPTIONS "-gencode=arch=compute_80,code=compute_80")
foreach(capability IN LISTS ARCHITECTURES)
  if(NOT capability MATCHES "^[0-9]+$" OR capability LESS 80)
    message(FATAL_ERROR "JAXKNN_CUDA_ARCHITECTURES has '${capability}'; expected numbers from 80 up, as in '80;90'.")
  endif()
  list(APPEND GENCODE_OPTIONS "-gencode=arch=compute_80,code=sm_${capability}")
endforeach()
