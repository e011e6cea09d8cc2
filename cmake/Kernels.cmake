# Chooses the CUDA sources, for the build and for the emulator.
#
# JAXKNN_KERNELS: unset builds all. Else a list such as "window_sm80/bfloat16;search", of families
# (gather, window_sm80, window_sm90, match and search) with or without a dtype.

get_filename_component(CUDA_FOLDER "${CMAKE_CURRENT_LIST_DIR}/../csrc/cuda" ABSOLUTE)

# Sets `sources`, and `definition` for csrc/cuda/built.h. Further arguments are families to leave out.
function(choose_kernels sources definition)
  file(GLOB_RECURSE all CONFIGURE_DEPENDS "${CUDA_FOLDER}/*.cu" "${CUDA_FOLDER}/*.cc")
  set(wanted "$ENV{JAXKNN_KERNELS}")
  set(unknown ${wanted})
  set(chosen "")
  set(names "\"\"")
  foreach(source IN LISTS all)
    if(source MATCHES "/(([a-z_0-9]+)/(b?float[0-9]+|search))\\.cu$")
      set(file "${CMAKE_MATCH_1}")
      set(family "${CMAKE_MATCH_2}")
      list(REMOVE_ITEM unknown "${file}" "${family}")
      if(family IN_LIST ARGN OR (wanted AND NOT file IN_LIST wanted AND NOT family IN_LIST wanted))
        continue()
      endif()
      string(APPEND names ",\"${file}\"")
    endif()
    list(APPEND chosen "${source}")
  endforeach()
  if(unknown)
    message(FATAL_ERROR "JAXKNN_KERNELS has '${unknown}'; expected gather, window_sm80, window_sm90, "
                        "match or search, perhaps with a dtype that it has, as in 'match/float32'.")
  endif()
  set(${sources} "${chosen}" PARENT_SCOPE)
  set(${definition} "JAXKNN_KERNEL_FILES=${names}" PARENT_SCOPE)
endfunction()
