# A project of its own, which uses an installed Ballast.
cmake_minimum_required(VERSION 3.25)
project(linear CXX)

find_package(ballast REQUIRED)
add_executable(linear linear.cc)
target_link_libraries(linear PRIVATE ballast::client)
