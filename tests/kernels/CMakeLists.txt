file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
ballast_add_test(kernel_tests
  SOURCES ${sources}
  LIBRARIES ballast_kernels $<TARGET_NAME_IF_EXISTS:ballast_kernels_cuda>)
