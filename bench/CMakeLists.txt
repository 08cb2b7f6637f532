file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(ballast_bench ${sources})
target_link_libraries(ballast_bench
  PRIVATE ballast_kernels $<TARGET_NAME_IF_EXISTS:ballast_kernels_cuda>)
install(TARGETS ballast_bench)

add_executable(ballast_load serving/load.cc)
target_link_libraries(ballast_load PRIVATE ballast::client)
install(TARGETS ballast_load COMPONENT tests EXCLUDE_FROM_ALL)
