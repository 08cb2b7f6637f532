file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
ballast_add_test(engine_tests SOURCES ${sources} LIBRARIES ballast_engine)
ballast_compile_by_folder(engine_tests)
