# Finds Highway's headers: the installed ones, else a pinned release, else the distribution's
# package. The last two go into the build folder, so neither needs root. Highway's library is not
# needed: see src/core/simd_target.cpp.
set(logitkit_highway_oldest 1.0.3)
set(logitkit_highway_release 1.2.0)
set(logitkit_highway_sha256 7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343)
set(logitkit_highway_folder ${PROJECT_BINARY_DIR}/highway)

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

# Each of these two sets `result` to an include folder, or says why it cannot.
function(logitkit_download_highway result)
  set(archive ${logitkit_highway_folder}/release.tar.gz)
  # EXPECTED_HASH would make a site that cannot be reached fatal.
  file(DOWNLOAD
       https://github.com/google/highway/archive/refs/tags/${logitkit_highway_release}.tar.gz
       ${archive} STATUS status INACTIVITY_TIMEOUT 10 TIMEOUT 30 TLS_VERIFY ON)
  list(POP_FRONT status failed)
  if(NOT failed)
    file(SHA256 ${archive} hash)
    if(hash STREQUAL logitkit_highway_sha256)
      file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${logitkit_highway_folder})
      set(${result} ${logitkit_highway_folder}/highway-${logitkit_highway_release} PARENT_SCOPE)
      return()
    endif()
    set(status "what arrived has the wrong hash")  # As a proxy's page of refusal does.
  endif()
  message(STATUS "logitkit: could not download Highway ${logitkit_highway_release}: ${status}")
endfunction()

function(logitkit_unpack_highway_package result)
  find_program(logitkit_apt_get apt-get NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
  if(NOT logitkit_apt_get)
    message(STATUS "logitkit: no apt-get to fetch the distribution's Highway with")
    return()
  endif()
  set(folder ${logitkit_highway_folder}/package)
  file(REMOVE_RECURSE ${folder})
  file(MAKE_DIRECTORY ${folder}/lists/partial)
  set(in_folder WORKING_DIRECTORY ${folder} TIMEOUT 300 OUTPUT_QUIET ERROR_VARIABLE errors)
  execute_process(COMMAND ${logitkit_apt_get} download libhwy-dev RESULT_VARIABLE failed
                  ${in_folder})
  if(failed)
    # The system's package lists are stale, or absent as in a container. Updating them takes root,
    # so apt gets lists of its own, from the system's mirrors and checked with the system's keys.
    file(WRITE ${folder}/apt.conf
         "Dir::State::Lists \"${folder}/lists\"; Dir::Cache \"${folder}\";\n"
         "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
         "#clear APT::Update::Post-Invoke-Success;\n")
    set(apt ${logitkit_apt_get} --config-file ${folder}/apt.conf)
    execute_process(COMMAND ${apt} update ${in_folder})
    execute_process(COMMAND ${apt} download libhwy-dev RESULT_VARIABLE failed ${in_folder})
  endif()
  if(failed)
    message(STATUS "logitkit: apt-get could not download libhwy-dev: ${errors}")
    return()
  endif()
  file(GLOB package ${folder}/libhwy-dev_*.deb)
  execute_process(COMMAND dpkg-deb --extract ${package} ${folder} COMMAND_ERROR_IS_FATAL ANY)
  set(${result} ${folder}/usr/include PARENT_SCOPE)
endfunction()

find_path(LOGITKIT_HIGHWAY_INCLUDE_DIR hwy/highway.h VALIDATOR logitkit_check_highway
          DOC "The folder that holds hwy/")
if(NOT LOGITKIT_HIGHWAY_INCLUDE_DIR)
  set(logitkit_fetched "")
  logitkit_download_highway(logitkit_fetched)
  if(NOT logitkit_fetched)
    logitkit_unpack_highway_package(logitkit_fetched)
  endif()
  if(logitkit_fetched)
    set_property(CACHE LOGITKIT_HIGHWAY_INCLUDE_DIR PROPERTY VALUE ${logitkit_fetched})
  endif()
endif()

set(logitkit_highway_usable TRUE)
logitkit_check_highway(logitkit_highway_usable ${LOGITKIT_HIGHWAY_INCLUDE_DIR})
if(NOT logitkit_highway_usable)
  message(FATAL_ERROR
          "logitkit needs the headers of Highway ${logitkit_highway_oldest} or later, and could "
          "neither find nor fetch them. Install your system's package (libhwy-dev, highway-devel), "
          "or set LOGITKIT_HIGHWAY_INCLUDE_DIR to a folder that holds hwy/.")
endif()
message(STATUS "logitkit Highway: ${LOGITKIT_HIGHWAY_INCLUDE_DIR}")

add_library(logitkit_highway INTERFACE)
target_include_directories(logitkit_highway SYSTEM INTERFACE ${LOGITKIT_HIGHWAY_INCLUDE_DIR})
