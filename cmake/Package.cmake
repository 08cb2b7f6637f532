# `cpack --config build/CPackConfig.cmake -B dist` makes a .deb of what `cmake --install` installs,
# for the distribution that it was built on.
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)
install(DIRECTORY docs/ TYPE DOC)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Ballast maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Server that keeps quantized weights resident on GPUs")
set(CPACK_PACKAGE_DESCRIPTION
  "ballastd serves Linear, Attention, Elementwise and whole programs over gRPC.
The package also holds the C++ client, the API's .proto files and the manual.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libgrpc++-dev, libprotobuf-dev, protobuf-compiler-grpc")
if(BALLAST_HAS_CUDA)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS ${CUDAToolkit_LIBRARY_DIR})
  # Not a dependency, since a toolkit need not come from packages.
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS
    libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
endif()
include(CPack)
