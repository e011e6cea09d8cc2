# Chooses the CUDA sources, for the build and for the emulator.
#
# JAXKNN_KERNELS: unset builds all. Else a list such as "window_sm80/bfloat16;search", of families
# (gather, table_sm80, window_sm80, window_sm90, match and search) with or without a dtype.

get_filename_component(CUDA_FOLDER "${CMAKE_CURRENT_LIST_DIR}/../csrc/cuda" ABSOLUTE)

# Each of these is a source file of its own, so that they compile in parallel, the slowest first.
set(KERNEL_UNITS gather/float16 gather/bfloat16 gather/float32 search/search match/float16
    match/bfloat16 match/float32 window_sm80/float16 window_sm80/bfloat16 window_sm80/float32
    table_sm80/float16 table_sm80/bfloat16 table_sm80/float32
    window_sm90/float16 window_sm90/bfloat16 gather/float64 match/float64)
set(float16_type Float16)
set(bfloat16_type BFloat16)
set(float32_type float)
set(float64_type double)

# Sets `sources`, and `definition` for csrc/cuda/built.h. Further arguments are families to leave out.
function(choose_kernels sources definition)
  set(wanted "$ENV{JAXKNN_KERNELS}")
  set(unknown ${wanted})
  set(chosen "")
  set(names "\"\"")
  foreach(unit IN LISTS KERNEL_UNITS)
    get_filename_component(family "${unit}" DIRECTORY)
    get_filename_component(dtype "${unit}" NAME)
    list(REMOVE_ITEM unknown "${unit}" "${family}")
    if(family IN_LIST ARGN OR (wanted AND NOT unit IN_LIST wanted AND NOT family IN_LIST wanted))
      continue()
    endif()
    set(source "${CMAKE_BINARY_DIR}/kernels/${unit}.cu")
    file(CONFIGURE OUTPUT "${source}" CONTENT
         "#define JAXKNN_ELEMENT ${${dtype}_type}\n#include \"cuda/${family}/passes.cuh\"\n")
    list(APPEND chosen "${source}")
    string(APPEND names ",\"${unit}\"")
  endforeach()
  file(GLOB_RECURSE others CONFIGURE_DEPENDS "${CUDA_FOLDER}/*.cu" "${CUDA_FOLDER}/*.cc")
  list(APPEND chosen ${others})
  if(unknown)
    message(FATAL_ERROR "JAXKNN_KERNELS has '${unknown}'; expected gather, table_sm80, window_sm80, "
                        "window_sm90, match or search, perhaps with a dtype that it has, as in "
                        "'match/float32'.")
  endif()
  set(${sources} "${chosen}" PARENT_SCOPE)
  set(${definition} "JAXKNN_KERNEL_FILES=${names}" PARENT_SCOPE)
endfunction()
