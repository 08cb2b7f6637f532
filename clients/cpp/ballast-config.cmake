# find_package(ballast) gives the C++ client as the target ballast::client.
include(CMakeFindDependencyMacro)

# A current Protobuf needs its own package file, which the distributions' does not have.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf MODULE)
endif()
find_dependency(absl CONFIG)
find_dependency(gRPC CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/ballast-targets.cmake)
