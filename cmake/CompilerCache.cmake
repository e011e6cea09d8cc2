# Compiles through ccache or sccache, if one is installed and no other launcher is set.

find_program(COMPILER_CACHE NAMES ccache sccache NO_CACHE)
foreach(language CXX CUDA)
  set(launcher CMAKE_${language}_COMPILER_LAUNCHER)
  if(COMPILER_CACHE AND NOT DEFINED ${launcher} AND NOT DEFINED ENV{${launcher}})
    set(${launcher} "${COMPILER_CACHE}")
  endif()
endforeach()
