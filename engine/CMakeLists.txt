find_package(absl REQUIRED)
find_package(ICU REQUIRED COMPONENTS uc)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
find_library(ISAL_LIBRARY isal REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
if(NOT BALLAST_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "/cuda_[^/]*$")
endif()

add_library(ballast_engine STATIC ${sources})
target_link_libraries(ballast_engine
  PUBLIC ballast_kernels absl::status absl::statusor absl::strings absl::str_format
  PRIVATE absl::time ICU::uc nlohmann_json::nlohmann_json OpenSSL::Crypto ZLIB::ZLIB ${ISAL_LIBRARY})
ballast_compile_by_folder(ballast_engine)
# A fused multiply-add would round differently from every other quantizer.
set_source_files_properties(weights/quantize.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

if(BALLAST_HAS_CUDA)
  # Only backends/ sees CUDA, so the rest compiles the same with and without it.
  target_link_libraries(ballast_engine PRIVATE $<LINK_ONLY:ballast_kernels_cuda>)
  list(FILTER sources INCLUDE REGEX "/backends/(open|cuda_.*)\\.cc$")
  set_source_files_properties(${sources} PROPERTIES
    COMPILE_DEFINITIONS BALLAST_HAS_CUDA
    COMPILE_OPTIONS "-isystem;${CUDAToolkit_INCLUDE_DIRS}")
endif()
