file(GLOB sources CONFIGURE_DEPENDS core/*.cpp ops/*.cpp backends/*.cpp backends/metal/*.cpp)
list(APPEND sources ${logitkit_metal_dir}/source.cpp)
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS backends/cpu/*.cpp)
list(APPEND sources ${cpu_sources})
if(NOT SKBUILD)  # A wheel has no use for the C interface.
  file(GLOB c_sources CONFIGURE_DEPENDS c_api/*.cpp)
  list(APPEND sources ${c_sources})
endif()
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS backends/cuda/*.cpp backends/cuda/*.cu)
if(NOT logitkit_cuda_mode STREQUAL "OFF")
  list(APPEND sources ${cuda_sources})
endif()
list(JOIN logitkit_cuda_architectures " " architectures)
set_source_files_properties(backends/cuda/backend.cpp PROPERTIES COMPILE_DEFINITIONS
                            LOGITKIT_CUDA_ARCHITECTURES="${architectures}")
if(logitkit_cuda_mode STREQUAL "STANDIN")
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
else()
  # A tolerance that is rounded once less could give another verdict than the CPU's.
  set_source_files_properties(backends/cuda/compare.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
endif()
if(LOGITKIT_SANITIZE MATCHES "address")
  # These checks keep every SIMD vector out of registers, which makes the build many times slower.
  # A null or misaligned vector access faults without them.
  set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS
      "-fno-sanitize=null,alignment,vptr,object-size;-fno-sanitize-address-use-after-scope")
endif()

# Compiled once, for the shared library, the Python extension and the tests. The last two also use
# headers below the public interface.
add_library(logitkit_objects OBJECT ${sources})
target_compile_definitions(logitkit_objects PRIVATE LOGITKIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(logitkit_objects
                      PUBLIC logitkit_settings logitkit_cuda_runtime Threads::Threads
                      PRIVATE logitkit_highway)

add_library(logitkit SHARED)
add_library(logitkit::logitkit ALIAS logitkit)
target_link_libraries(logitkit PRIVATE logitkit_objects)
target_include_directories(logitkit INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(logitkit INTERFACE cxx_std_20)
# C++ option structs may grow in a minor release, so a C++ program is then compiled again.
set_target_properties(logitkit PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# Apple's C++ library hides its templates itself, and its linker has no version scripts.
if(NOT APPLE)
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  target_link_options(logitkit PRIVATE LINKER:--version-script=${exports})
  set_target_properties(logitkit PROPERTIES LINK_DEPENDS ${exports})
endif()

option(LOGITKIT_INSTALL "Install the libraries and headers" ${PROJECT_IS_TOP_LEVEL})
if(LOGITKIT_INSTALL AND NOT SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/Install.cmake)
endif()
