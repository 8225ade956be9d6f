# A user's project, with logitkit either installed or as a source tree.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

if(SOURCE_TREE)
  add_subdirectory(${SOURCE_TREE} logitkit)
else()
  find_package(logitkit 0.1 REQUIRED)
endif()
add_executable(loss loss.cpp)
target_link_libraries(loss PRIVATE logitkit::logitkit)
