# Finds Highway's headers. Its library is not needed: see src/core/simd_target.cpp.
find_path(LOGITKIT_HIGHWAY_INCLUDE_DIR hwy/highway.h DOC "The folder that holds hwy/")

if(NOT LOGITKIT_HIGHWAY_INCLUDE_DIR)
  message(FATAL_ERROR "logitkit needs Highway's headers. Install libhwy-dev.")
endif()

add_library(logitkit_highway INTERFACE)
target_include_directories(logitkit_highway SYSTEM INTERFACE ${LOGITKIT_HIGHWAY_INCLUDE_DIR})
