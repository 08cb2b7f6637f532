# The kernels need only a compiler and the CUDA toolkit, so they also build alone:
#   cmake -S kernels -B build-kernels
cmake_minimum_required(VERSION 3.25)
if(NOT PROJECT_NAME)
  project(ballast_kernels CXX)
  include(../cmake/Toolchain.cmake)
endif()

find_package(Threads REQUIRED)

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS cpu/*.cc)
add_library(ballast_kernels STATIC ${cpu_sources})
target_include_directories(ballast_kernels PUBLIC ${BALLAST_ROOT})
target_link_libraries(ballast_kernels PUBLIC Threads::Threads)
if(NOT BALLAST_SANITIZE)
  set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS
    "-O3;-fno-math-errno;-fno-trapping-math;-ffp-contract=fast")
endif()

if(BALLAST_HAS_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cc)

  # One translation unit for each entry of the list in formats.h.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS formats/formats.h)
  file(READ formats/formats.h formats)
  string(REGEX REPLACE ".*using All =[ \n]+List<([^>]*)>.*" "\\1" formats "${formats}")
  string(REGEX MATCHALL "[A-Za-z0-9_]+" formats "${formats}")
  foreach(format IN LISTS formats)
    string(TOLOWER ${format} header)
    configure_file(cuda/linear/format_unit.cu.in formats/${header}.cu @ONLY)
    list(APPEND cuda_sources ${CMAKE_CURRENT_BINARY_DIR}/formats/${header}.cu)
  endforeach()

  add_library(ballast_kernels_cuda STATIC ${cuda_sources})
  target_link_libraries(ballast_kernels_cuda
    PUBLIC ballast_kernels CUDA::cudart_static CUDA::cublasLt)
  target_compile_definitions(ballast_kernels_cuda INTERFACE BALLAST_HAS_CUDA)
endif()
