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
  add_library(ballast_kernels_cuda STATIC ${cuda_sources})
  target_link_libraries(ballast_kernels_cuda
    PUBLIC ballast_kernels CUDA::cudart_static CUDA::cublasLt)
  target_compile_definitions(ballast_kernels_cuda INTERFACE BALLAST_HAS_CUDA)
endif()
