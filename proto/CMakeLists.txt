# A current Protobuf needs its own package file, which the distributions' does not have.
find_package(Protobuf CONFIG QUIET GLOBAL)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED GLOBAL)
endif()
find_package(gRPC CONFIG REQUIRED GLOBAL)

# A library of the messages in the .proto files under the current source folder.
function(ballast_add_messages name)
  set(root ${CMAKE_CURRENT_SOURCE_DIR})
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${generated})
  file(GLOB_RECURSE protos CONFIGURE_DEPENDS RELATIVE ${root} *.proto)
  list(TRANSFORM protos REPLACE "(.*)proto$" "${generated}/\\1pb.cc" OUTPUT_VARIABLE sources)
  list(TRANSFORM protos REPLACE "(.*)proto$" "${generated}/\\1pb.h" OUTPUT_VARIABLE headers)
  add_custom_command(OUTPUT ${sources} ${headers}
    COMMAND protobuf::protoc --cpp_out=${generated} ${protos}
    DEPENDS ${protos} WORKING_DIRECTORY ${root} VERBATIM)
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "-O1;-w")
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf)
endfunction()

# The API's messages and their framing, for the server and the C++ client.
ballast_add_messages(ballast_proto)
target_sources(ballast_proto PRIVATE ballast/framing.cc ballast/shared_stream.cc)
target_include_directories(ballast_proto PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
set_target_properties(ballast_proto PROPERTIES EXPORT_NAME proto POSITION_INDEPENDENT_CODE ON)

install(TARGETS ballast_proto EXPORT ballast)
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/generated/ballast TYPE INCLUDE
  FILES_MATCHING PATTERN *.pb.h)
install(DIRECTORY ballast TYPE INCLUDE FILES_MATCHING PATTERN *.proto)
