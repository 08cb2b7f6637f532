# All but ballast_load need no gRPC, so they also build alone, with the kernels:
#   cmake -S bench -B build-bench
cmake_minimum_required(VERSION 3.25)
if(NOT PROJECT_NAME)
  project(ballast_bench CXX)
  include(../cmake/Toolchain.cmake)
  add_subdirectory(../kernels kernels)
endif()

find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(ballast_bench ${sources})
target_link_libraries(ballast_bench
  PRIVATE CLI11::CLI11 ballast_kernels $<TARGET_NAME_IF_EXISTS:ballast_kernels_cuda>)
install(TARGETS ballast_bench)

if(TARGET ballast::client)
  add_executable(ballast_load serving/load.cc)
  target_link_libraries(ballast_load PRIVATE ballast::client)
  install(TARGETS ballast_load COMPONENT tests EXCLUDE_FROM_ALL)
endif()

find_package(ggml CONFIG QUIET)
if(ggml_FOUND)
  message(STATUS "Ballast: the benchmarks' peer is the ggml of ${ggml_DIR}")
  add_subdirectory(peer)
else()
  message(STATUS "Ballast: ggml was not found, so the benchmarks have no --peer")
endif()
