find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(logitkit_limits SHARED limits.cpp)
target_include_directories(logitkit_limits PRIVATE .)
target_link_libraries(logitkit_limits PRIVATE logitkit_objects logitkit_highway OpenMP::OpenMP_CXX)
