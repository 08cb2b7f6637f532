include(CMakePackageConfigHelpers)
find_package(absl REQUIRED)

add_library(ballast_client STATIC client.cc connection.cc copier.cc shared_memory.cc)
add_library(ballast::client ALIAS ballast_client)
target_include_directories(ballast_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_compile_features(ballast_client PUBLIC cxx_std_20)
target_link_libraries(ballast_client
  PUBLIC ballast_proto absl::statusor PRIVATE absl::synchronization gRPC::grpc++)
set_target_properties(ballast_client PROPERTIES EXPORT_NAME client POSITION_INDEPENDENT_CODE ON)
ballast_compile_by_folder(ballast_client)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ballast)
write_basic_package_version_file(ballast-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS ballast_client EXPORT ballast INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ballast TYPE INCLUDE)
install(EXPORT ballast FILE ballast-targets.cmake NAMESPACE ballast:: DESTINATION ${package_dir})
install(FILES ballast-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/ballast-config-version.cmake
  DESTINATION ${package_dir})
