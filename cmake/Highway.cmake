# Finds Highway's headers. Its library is not needed: see src/core/simd_target.cpp.
set(logitkit_highway_oldest 1.0.3)

# Sets `result` to false unless `include_dir` holds a Highway that is new enough.
function(logitkit_check_highway result include_dir)
  set(version "")
  foreach(header highway.h base.h)  # The version moved from one to the other.
    if(EXISTS ${include_dir}/hwy/${header})
      file(STRINGS ${include_dir}/hwy/${header} lines REGEX "^#define HWY_(MAJOR|MINOR|PATCH) ")
      string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
      list(APPEND version ${numbers})
    endif()
  endforeach()
  list(JOIN version . version)
  if(NOT version OR version VERSION_LESS logitkit_highway_oldest)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_path(LOGITKIT_HIGHWAY_INCLUDE_DIR hwy/highway.h VALIDATOR logitkit_check_highway
          DOC "The folder that holds hwy/")
set(logitkit_highway_usable TRUE)
logitkit_check_highway(logitkit_highway_usable ${LOGITKIT_HIGHWAY_INCLUDE_DIR})
if(NOT logitkit_highway_usable)
  message(FATAL_ERROR
          "logitkit needs the headers of Highway ${logitkit_highway_oldest} or later. Install your "
          "system's package (libhwy-dev on Debian and Ubuntu, highway-devel on Fedora, highway on "
          "Homebrew, libhwy on conda-forge), or set LOGITKIT_HIGHWAY_INCLUDE_DIR to a folder that "
          "holds hwy/. Without root, `${PROJECT_SOURCE_DIR}/scripts/fetch-highway.sh FOLDER` makes "
          "such a folder.")
endif()
message(STATUS "logitkit Highway: ${LOGITKIT_HIGHWAY_INCLUDE_DIR}")

add_library(logitkit_highway INTERFACE)
target_include_directories(logitkit_highway SYSTEM INTERFACE ${LOGITKIT_HIGHWAY_INCLUDE_DIR})
