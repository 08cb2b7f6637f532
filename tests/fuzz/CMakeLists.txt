# libFuzzer targets. `./dev test fuzz` builds them with Clang in build/fuzz, and runs every
# NAME_fuzzer.cc here on the seeds that fuzz_seeds writes into a folder of that name.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "BALLAST_FUZZ needs Clang: configure with -DCMAKE_CXX_COMPILER=clang++")
endif()
find_package(nlohmann_json REQUIRED)

# The kernels are sanitized, but their coverage would only slow the search.
foreach(target ballast_engine ballast_wire)
  target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()

add_executable(fuzz_seeds seeds.cc request_seeds.cc ../engine/io/sample_files.cc)
target_include_directories(fuzz_seeds PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(fuzz_seeds PRIVATE ballast_proto)
add_custom_target(fuzzers DEPENDS fuzz_seeds)

# ballast_add_fuzzer(NAME LIBRARY...) builds NAME.cc.
function(ballast_add_fuzzer name)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name})
endfunction()

add_library(file_checks STATIC file_checks.cc)
target_link_libraries(file_checks PUBLIC ballast_engine nlohmann_json::nlohmann_json)
ballast_add_fuzzer(gguf_fuzzer file_checks)
ballast_add_fuzzer(safetensors_fuzzer file_checks)
ballast_add_fuzzer(request_fuzzer ballast_wire)
