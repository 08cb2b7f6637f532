# Turns BALLAST_CUDA_ARCHITECTURES into nvcc flags, in BALLAST_GENCODE. CMAKE_CUDA_ARCHITECTURES
# cannot do it: Debian 12's CMake does not accept "90a".

if(NOT BALLAST_CUDA_ARCHITECTURES)
  execute_process(
    COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE installed RESULT_VARIABLE failed ERROR_QUIET)
  string(REPLACE "." "" installed "${installed}")
  string(REGEX MATCHALL "[0-9]+" installed "${installed}")
  list(FILTER installed EXCLUDE REGEX "^[0-7].$")
  if(failed OR NOT installed)
    set(installed 90)
  endif()
  list(REMOVE_DUPLICATES installed)
  set(BALLAST_CUDA_ARCHITECTURES "${installed}" CACHE STRING
      "Such as 80;90a;100;120;80-virtual. By default the installed GPUs', or else 90a" FORCE)
endif()

# Hopper's kernels use wgmma, which only the "a" variant has.
list(TRANSFORM BALLAST_CUDA_ARCHITECTURES REPLACE "^90$" "90a")

set(CMAKE_CUDA_ARCHITECTURES OFF)
set(BALLAST_GENCODE "")
foreach(architecture IN LISTS BALLAST_CUDA_ARCHITECTURES)
  if(architecture MATCHES "^(.+)-virtual$")
    list(APPEND BALLAST_GENCODE -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
  else()
    list(APPEND BALLAST_GENCODE -gencode=arch=compute_${architecture},code=sm_${architecture})
  endif()
endforeach()
