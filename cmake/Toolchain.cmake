# Language settings, shared by the whole project and by kernels/ when it is built alone.
include_guard(GLOBAL)

option(BALLAST_CUDA "Build the CUDA backend if nvcc is found" ON)
option(BALLAST_TESTS "Build the tests" OFF)
option(BALLAST_FUZZ "Build the fuzzers, which need Clang" OFF)
option(BALLAST_WERROR "Treat compiler warnings as errors" OFF)
set(BALLAST_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH BALLAST_ROOT)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${BALLAST_WERROR}>>:-Werror>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${BALLAST_WERROR}>>:-Werror=all-warnings>")

if(BALLAST_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${BALLAST_SANITIZE};-fno-sanitize-recover=all;-O1;-g1>")
  add_link_options(-fsanitize=${BALLAST_SANITIZE})
endif()

set(BALLAST_HAS_CUDA OFF)
if(BALLAST_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(CMAKE_CUDA_COMPILER)
    set(BALLAST_HAS_CUDA ON)
  endif()
endif()

if(BALLAST_HAS_CUDA)
  include(${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake)
  # Static, and never linked with the driver, so that a build starts on a host without one.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  # An installed program finds cuBLAS where the build did, even if the loader was never told.
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.26)
    add_library(CUDA::nvToolsExt INTERFACE IMPORTED)  # It insists on this, which CUDA 13 dropped.
  endif()
  find_package(CUDAToolkit 13 REQUIRED)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # Debian 12's CMake does not know it.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;${BALLAST_GENCODE}>")
  message(STATUS "Ballast: building for CUDA architectures ${BALLAST_CUDA_ARCHITECTURES}")
elseif(BALLAST_CUDA)
  message(STATUS "Ballast: nvcc was not found, so this build is CPU-only")
else()
  message(STATUS "Ballast: BALLAST_CUDA is off, so this build is CPU-only")
endif()

# Compiles each folder of a target's sources as one unit, so names in a folder's anonymous namespaces
# must differ. Three quarters of a small file's compile time goes on the standard library's and
# Abseil's headers, and clang-tidy pays for them again.
function(ballast_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()
