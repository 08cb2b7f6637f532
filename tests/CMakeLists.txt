find_package(GTest REQUIRED)

# Test code is not worth optimizing fully: GoogleTest's macros make that slow, and a sanitizer's
# checks make it slower still.
set(test_optimization -O1)
if(BALLAST_SANITIZE)
  set(test_optimization -O0)
endif()

# One test program, which ctest runs whole.
function(ballast_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE ${test_optimization})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  install(TARGETS ${name} COMPONENT tests EXCLUDE_FROM_ALL)
endfunction()

add_subdirectory(kernels)
add_subdirectory(engine)
add_subdirectory(server)
