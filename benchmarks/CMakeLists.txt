add_library(logitkit_limits SHARED limits.cpp)
set_target_properties(logitkit_limits PROPERTIES SUFFIX .so)  # One name on every system.
target_include_directories(logitkit_limits PRIVATE .)
target_link_libraries(logitkit_limits PRIVATE logitkit_objects logitkit_highway)
if(APPLE)
  # Apple's clang has no OpenMP runtime. This takes torch's, which would abort beside a second one.
  target_compile_options(logitkit_limits PRIVATE "SHELL:-Xclang -fopenmp")
  target_link_options(logitkit_limits PRIVATE LINKER:-undefined,dynamic_lookup)
else()
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(logitkit_limits PRIVATE OpenMP::OpenMP_CXX)
endif()
