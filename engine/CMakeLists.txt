find_package(absl REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
if(NOT BALLAST_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "/cuda_[^/]*$")
endif()

add_library(ballast_engine STATIC ${sources})
target_link_libraries(ballast_engine
  PUBLIC ballast_kernels absl::status absl::statusor absl::strings absl::str_format
  PRIVATE absl::time nlohmann_json::nlohmann_json OpenSSL::Crypto ZLIB::ZLIB)
ballast_compile_by_folder(ballast_engine)
