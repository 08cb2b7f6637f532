find_package(absl REQUIRED)
find_package(CLI11 REQUIRED)
find_package(ICU REQUIRED COMPONENTS uc)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)

add_subdirectory(proto)

# From messages to the engine's requests. It has no gRPC, so that a fuzzer can link it.
file(GLOB wire_sources CONFIGURE_DEPENDS wire/*.cc)
add_library(ballast_wire STATIC ${wire_sources})
target_link_libraries(ballast_wire PUBLIC ballast_engine ballast_proto PRIVATE OpenSSL::Crypto)
ballast_compile_by_folder(ballast_wire)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${wire_sources} ${CMAKE_CURRENT_SOURCE_DIR}/main.cc)
configure_file(version.h.in generated/server/version.h)
add_library(ballast_server STATIC ${sources})
target_include_directories(ballast_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(ballast_server
  PUBLIC ballast_wire
  PRIVATE ballast_standard_proto absl::synchronization gRPC::grpc++ prometheus-cpp::core OpenSSL::SSL
    CLI11::CLI11 ICU::uc PkgConfig::httplib)
ballast_compile_by_folder(ballast_server)

add_executable(ballastd main.cc)
target_link_libraries(ballastd PRIVATE ballast_server)
install(TARGETS ballastd)
