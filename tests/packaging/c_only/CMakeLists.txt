# A user's project that never enables C++.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES C)

find_package(logitkit REQUIRED)
add_executable(loss ../loss.c)
target_link_libraries(loss PRIVATE logitkit::logitkit m)
