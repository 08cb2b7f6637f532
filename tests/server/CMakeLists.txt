# The server's behaviour is tested through its API, in tests/python/server, partly on this binary.
add_executable(ballastd_with_faults ballastd_with_faults.cc)
target_link_libraries(ballastd_with_faults PRIVATE ballast_server)
install(TARGETS ballastd_with_faults COMPONENT tests EXCLUDE_FROM_ALL)

ballast_add_test(client_tests SOURCES client_test.cc LIBRARIES ballast_client)
add_dependencies(client_tests ballastd)

find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
add_test(NAME package_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package_test.sh ${CMAKE_BINARY_DIR})
if(BALLAST_SANITIZE OR NOT DPKG_SHLIBDEPS)
  set_tests_properties(package_test PROPERTIES DISABLED ON)
endif()
