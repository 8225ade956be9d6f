find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
# The released wheels use the stable ABI. For Python 3.10 and 3.11 that takes nanobind's split mode,
# in which the code that depends on Python's version comes from the package nanobind-backend.
if(SKBUILD_SABI_VERSION)
  set(split_mode BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${split_mode} ${sources})
target_link_libraries(_native PRIVATE logitkit_objects ${CMAKE_DL_LIBS})
target_compile_definitions(_native PRIVATE LOGITKIT_VERSION="${PROJECT_VERSION}")
# Keeps our copy of the CUDA runtime apart from torch's.
target_link_options(_native PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
# Calls to the library's public functions then skip the PLT.
target_link_options(_native PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:-Bsymbolic-functions>)

# Outside a wheel's build the extension goes beside the sources, so that PYTHONPATH=python finds it.
set(package_folder ${CMAKE_CURRENT_SOURCE_DIR}/logitkit)
if(SKBUILD OR CMAKE_CROSSCOMPILING)
  set(package_folder ${CMAKE_CURRENT_BINARY_DIR})
endif()
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package_folder})
nanobind_add_stub(logitkit_python MODULE _native OUTPUT ${package_folder}/_native.pyi
                  PYTHON_PATH ${package_folder} DEPENDS _native)
install(TARGETS _native LIBRARY DESTINATION logitkit COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${package_folder}/_native.pyi DESTINATION logitkit COMPONENT python EXCLUDE_FROM_ALL)
