# The built-in providers of matrix products, for C and C++ callers. Only their headers are needed
# here: the library loads each when a call first needs it, so nothing links to them. The Python
# package never does, since it borrows the products of NumPy or torch.
set(LOGITKIT_ONEDNN AUTO CACHE STRING "Products on the CPU by oneDNN: AUTO, ON or OFF")
set(LOGITKIT_CUBLAS AUTO CACHE STRING "Products on a GPU by cuBLAS: AUTO, ON or OFF")
set(logitkit_system_cblas "")
if(APPLE)
  set(logitkit_system_cblas /System/Library/Frameworks/Accelerate.framework/Accelerate)
endif()
set(LOGITKIT_CBLAS "${logitkit_system_cblas}" CACHE STRING
    "A CBLAS library, as dlopen takes it, for products on the CPU in place of oneDNN")

# Lets `source` use the provider if `option` allows it and its header and library were found.
function(logitkit_use_provider option source include_dir library)
  if(${option} AND include_dir AND library AND NOT SKBUILD)
    cmake_path(GET library PARENT_PATH folder)
    # Naming one of the compiler's own folders would reorder its search.
    list(REMOVE_ITEM include_dir ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
    set_source_files_properties(
        ${PROJECT_SOURCE_DIR}/src/${source} TARGET_DIRECTORY logitkit_objects PROPERTIES
        COMPILE_DEFINITIONS ${option}_FOLDER="${folder}" INCLUDE_DIRECTORIES "${include_dir}")
    message(STATUS "${option}: ${library}")
  elseif(${option} AND NOT ${option} STREQUAL "AUTO")
    message(FATAL_ERROR "${option} is ${${option}}, but its header or library was not found.")
  else()
    message(STATUS "${option}: off")
  endif()
endfunction()

if(LOGITKIT_CBLAS AND NOT SKBUILD)
  set_source_files_properties(
      ${PROJECT_SOURCE_DIR}/src/backends/cpu/matmul/cblas.cpp TARGET_DIRECTORY logitkit_objects
      PROPERTIES COMPILE_DEFINITIONS LOGITKIT_CBLAS="${LOGITKIT_CBLAS}")
  message(STATUS "LOGITKIT_CBLAS: ${LOGITKIT_CBLAS}")
elseif(NOT APPLE)
  # oneDNN's own package file would also require OpenCL's development files.
  find_path(LOGITKIT_ONEDNN_INCLUDE_DIR dnnl.h DOC "The folder that holds dnnl.h")
  find_library(LOGITKIT_ONEDNN_LIBRARY dnnl)
  logitkit_use_provider(LOGITKIT_ONEDNN backends/cpu/matmul/onednn.cpp
                        "${LOGITKIT_ONEDNN_INCLUDE_DIR}" "${LOGITKIT_ONEDNN_LIBRARY}")
endif()

if(logitkit_cuda_mode STREQUAL "ON")
  find_path(LOGITKIT_CUBLAS_INCLUDE_DIR cublas_v2.h
            HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # PyPI's toolkit has only the name with the version.
  string(REGEX MATCH "^[0-9]+" logitkit_cuda_major ${CMAKE_CUDA_COMPILER_VERSION})
  find_library(LOGITKIT_CUBLAS_LIBRARY NAMES cublas libcublas.so.${logitkit_cuda_major}
               NAMES_PER_DIR HINTS ${logitkit_cuda_library_dir})
  logitkit_use_provider(LOGITKIT_CUBLAS backends/cuda/matmul.cpp "${LOGITKIT_CUBLAS_INCLUDE_DIR}"
                        "${LOGITKIT_CUBLAS_LIBRARY}")
endif()

target_link_libraries(logitkit_objects PUBLIC ${CMAKE_DL_LIBS})
