add_executable(cross_entropy_example cross_entropy.cpp)
target_link_libraries(cross_entropy_example PRIVATE logitkit::logitkit Threads::Threads)
