find_package(GTest QUIET)
if(NOT GTest_FOUND)
  # A source tree, such as Debian's googletest package, which also serves cross builds.
  set(LOGITKIT_GTEST_SOURCE_DIR /usr/src/googletest CACHE PATH "GoogleTest's source tree")
  set(BUILD_GMOCK ON CACHE BOOL "" FORCE)
  set(INSTALL_GTEST OFF CACHE BOOL "" FORCE)
  add_subdirectory(${LOGITKIT_GTEST_SOURCE_DIR} googletest EXCLUDE_FROM_ALL SYSTEM)
endif()

# Plain float64 implementations. The Python tests load them too, to compare them with PyTorch.
file(GLOB oracle_sources CONFIGURE_DEPENDS oracle/*.cpp)
add_library(logitkit_oracle SHARED ${oracle_sources})
target_link_libraries(logitkit_oracle PRIVATE logitkit_settings)
set_target_properties(logitkit_oracle PROPERTIES SUFFIX .so)  # One name on every system.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpp/*.cpp stress/*.cpp)
if(logitkit_cuda_mode STREQUAL "STANDIN")
  file(GLOB standin_sources CONFIGURE_DEPENDS cuda_standin/*_test.cpp)
  list(APPEND sources ${standin_sources})
endif()
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(logitkit_test_support OBJECT ${support_sources})
target_include_directories(logitkit_test_support PUBLIC .)
target_link_libraries(logitkit_test_support PUBLIC logitkit_objects GTest::gmock)
set(metal_standin "")
if(LOGITKIT_METAL_STANDIN AND NOT APPLE)
  add_subdirectory(metal)
  set(metal_standin $<TARGET_FILE:metal_standin>)
endif()
set_source_files_properties(support/metal.cpp PROPERTIES COMPILE_DEFINITIONS
                            LOGITKIT_METAL_STANDIN="${metal_standin}")

add_executable(logitkit_tests ${sources})
target_link_libraries(logitkit_tests PRIVATE logitkit_objects logitkit_test_support logitkit_oracle
                                             logitkit_highway GTest::gmock_main)
# The tests' own code is not worth the optimiser's time, except where it fills the fuzzer's tensors.
target_compile_options(logitkit_tests PRIVATE -O0)
set_source_files_properties(stress/operand.cpp PROPERTIES COMPILE_OPTIONS -O1)
if(NOT APPLE)
  # Lets stress/allocation_test.cpp make operator new fail.
  target_link_options(logitkit_tests PRIVATE LINKER:--wrap=_Znwm)
endif()
if(logitkit_cuda_mode STREQUAL "STANDIN")
  # Lets cuda_standin/workspace_test.cpp count the calls of Workspace::reserve_bytes.
  target_link_options(logitkit_tests PRIVATE LINKER:--wrap=_ZN8logitkit9Workspace13reserve_bytesEm)
endif()

if(CMAKE_CROSSCOMPILING_EMULATOR)
  set_source_files_properties(cpp/context_test.cpp PROPERTIES COMPILE_DEFINITIONS LOGITKIT_EMULATED)
endif()

# Tensors of more than 2^31 elements, for `make test-large`.
file(GLOB large_sources CONFIGURE_DEPENDS large/*.cpp)
add_executable(logitkit_large_tests EXCLUDE_FROM_ALL ${large_sources})
target_link_libraries(logitkit_large_tests PRIVATE logitkit_objects logitkit_test_support
                                                   GTest::gmock_main)
target_compile_options(logitkit_large_tests PRIVATE -O0)

if(TARGET metal_standin)
  add_dependencies(logitkit_tests metal_standin)
  add_dependencies(logitkit_large_tests metal_standin)
endif()

# Metal's cases are tests of their own, so that `make test-metal` can run them.
set(shards 2)
set(filter_cpp -*etal*)
set(filter_metal *etal*)
foreach(suite cpp metal)
  foreach(shard RANGE 1 ${shards})
    math(EXPR index "${shard} - 1")
    set(name ${suite}_${shard}_of_${shards})
    add_test(NAME ${name} COMMAND logitkit_tests --gtest_brief=1 --gtest_filter=${filter_${suite}})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT
                         "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
  endforeach()
endforeach()
