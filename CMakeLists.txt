cmake_minimum_required(VERSION 3.25)
file(STRINGS VERSION version)
project(ballast VERSION ${version} LANGUAGES CXX)

include(cmake/Toolchain.cmake)
include(GNUInstallDirs)

add_subdirectory(kernels)
add_subdirectory(engine)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(clients/cpp)
add_subdirectory(bench)
include(cmake/Package.cmake)

if(BALLAST_FUZZ)
  add_subdirectory(tests/fuzz)
endif()

if(BALLAST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
