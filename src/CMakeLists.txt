file(GLOB sources CONFIGURE_DEPENDS core/*.cpp cpu/*.cpp ops/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp cuda/*.cu)
if(NOT logitkit_cuda_mode STREQUAL "OFF")
  list(APPEND sources ${cuda_sources})
endif()
if(logitkit_cuda_mode STREQUAL "STANDIN")
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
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
