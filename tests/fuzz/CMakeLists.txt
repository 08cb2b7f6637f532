# libFuzzer targets. `./dev test fuzz` builds them with Clang in build/fuzz, and runs every
# NAME_fuzzer.cc here on the seeds that fuzz_seeds writes into a folder of that name.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "BALLAST_FUZZ needs Clang: configure with -DCMAKE_CXX_COMPILER=clang++")
endif()
find_package(absl REQUIRED)
find_package(nlohmann_json REQUIRED)

# Only the part of the engine that the fuzzers reach is compiled, with coverage.
set(engine ${PROJECT_SOURCE_DIR}/engine)
add_library(fuzzed_engine STATIC
  ${engine}/status.cc ${engine}/tensor.cc
  ${engine}/io/byte_order.cc ${engine}/io/cursor.cc ${engine}/io/file.cc ${engine}/io/gguf.cc
  ${engine}/io/safetensors.cc ${engine}/io/tensor_file.cc ${engine}/io/text.cc)
target_include_directories(fuzzed_engine PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_options(fuzzed_engine PUBLIC -fsanitize=fuzzer-no-link)
target_link_libraries(fuzzed_engine
  PUBLIC absl::status absl::statusor absl::strings absl::str_format nlohmann_json::nlohmann_json)

add_executable(fuzz_seeds seeds.cc ../engine/io/sample_files.cc)
target_include_directories(fuzz_seeds PRIVATE ${PROJECT_SOURCE_DIR})
add_custom_target(fuzzers DEPENDS fuzz_seeds)

# ballast_add_fuzzer(NAME LIBRARY...) builds NAME.cc.
function(ballast_add_fuzzer name)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name})
endfunction()

add_library(file_checks STATIC file_checks.cc)
target_link_libraries(file_checks PUBLIC fuzzed_engine)
ballast_add_fuzzer(gguf_fuzzer file_checks)
ballast_add_fuzzer(safetensors_fuzzer file_checks)
