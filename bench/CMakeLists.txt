file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(ballast_bench ${sources})
target_link_libraries(ballast_bench
  PRIVATE ballast_kernels $<TARGET_NAME_IF_EXISTS:ballast_kernels_cuda>)
install(TARGETS ballast_bench)
