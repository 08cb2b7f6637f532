# Our programs on an installed ggml's public API.
add_library(ballast_peer_backend STATIC backend.cc)
target_include_directories(ballast_peer_backend PUBLIC ${BALLAST_ROOT})
target_link_libraries(ballast_peer_backend PUBLIC ggml::ggml)
# An installed libggml has no path to its backends' libraries. Unlike a RUNPATH, the program's RPATH
# serves for those too.
target_link_options(ballast_peer_backend INTERFACE LINKER:--disable-new-dtags)

target_sources(ballast_bench PRIVATE kernels.cc)
target_link_libraries(ballast_bench PRIVATE ballast_peer_backend)
target_compile_definitions(ballast_bench PRIVATE BALLAST_HAS_GGML)

add_executable(ballast_peer llama.cc model.cc model_file.cc rpc_server.cc ../flags.cc)
target_link_libraries(ballast_peer PRIVATE ballast_peer_backend)
if(TARGET ballast_load)
  add_dependencies(ballast_load ballast_peer)  # bench/serving/run.py runs the two.
endif()
