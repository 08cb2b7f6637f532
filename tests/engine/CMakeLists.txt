file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
if(BALLAST_SANITIZE)
  # It replaces operator new, which a sanitizer needs for itself.
  list(FILTER sources EXCLUDE REGEX "/host_memory_test\\.cc$")
endif()
ballast_add_test(engine_tests SOURCES ${sources} LIBRARIES ballast_engine)
ballast_compile_by_folder(engine_tests)
set_source_files_properties(weights/load_test.cc PROPERTIES
  COMPILE_DEFINITIONS BALLAST_DEFAULT_TEST_FILES="${PROJECT_SOURCE_DIR}/../shared/files")
