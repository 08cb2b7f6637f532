file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
ballast_add_test(kernel_tests
  SOURCES ${sources}
  LIBRARIES ballast_kernels $<TARGET_NAME_IF_EXISTS:ballast_kernels_cuda>)

# Again, with the code that processors without AVX2 run.
add_test(NAME kernel_tests_portable COMMAND kernel_tests --gtest_brief=1 --gtest_filter=-*/cuda)
set_tests_properties(kernel_tests_portable PROPERTIES ENVIRONMENT BALLAST_PORTABLE_CPU=1)
