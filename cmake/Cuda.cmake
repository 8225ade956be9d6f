# Resolves LOGITKIT_CUDA into logitkit_cuda_mode (ON, OFF or STANDIN) and the target
# logitkit_cuda_runtime, which is empty when the mode is OFF.
#
# The toolkit's files are found from the compiler. FindCUDAToolkit is avoided because in CMake 3.25
# it fails on CUDA 13, which no longer has libnvToolsExt.
set(logitkit_cuda_oldest 12)  # The first with C++20.
set(logitkit_cuda_oldest_gpu 75)  # As in src/backends/cuda/architectures.h.

# Sets `result` to the architectures that serve this machine's GPUs: machine code for each GPU that
# nvcc knows, and the newest PTX below it for each that nvcc does not.
function(logitkit_architectures_present result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE answer ERROR_QUIET)
  string(REGEX MATCHALL "\n[0-9]+\\.[0-9]" gpus "\n${answer}")
  list(TRANSFORM gpus REPLACE "[^0-9]" "")
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE answer)
  string(REGEX MATCHALL "[0-9]+" known "${answer}")
  list(SORT known COMPARE NATURAL ORDER DESCENDING)
  set(architectures "")
  foreach(gpu IN LISTS gpus)
    foreach(architecture IN LISTS known)
      if(architecture LESS logitkit_cuda_oldest_gpu)
        break()
      elseif(architecture EQUAL gpu)
        list(APPEND architectures ${architecture}-real)
        break()
      elseif(architecture LESS gpu)
        list(APPEND architectures ${architecture}-virtual)
        break()
      endif()
    endforeach()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()

set(logitkit_cuda_mode ${LOGITKIT_CUDA})
if(LOGITKIT_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(logitkit_cuda_mode OFF)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE logitkit_nvcc_banner)
    if(logitkit_nvcc_banner MATCHES "release ([0-9]+)"
       AND CMAKE_MATCH_1 GREATER_EQUAL logitkit_cuda_oldest)
      set(logitkit_cuda_mode ON)
    endif()
  endif()
  if(logitkit_cuda_mode AND NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    logitkit_architectures_present(logitkit_present)
    if(logitkit_present)
      set(CMAKE_CUDA_ARCHITECTURES "${logitkit_present}" CACHE STRING "CUDA architectures")
    else()
      set(logitkit_cuda_mode OFF)
      message(STATUS "nvidia-smi lists no GPU of sm_${logitkit_cuda_oldest_gpu} or later. To "
                     "compile logitkit for another machine's GPUs, set LOGITKIT_CUDA=ON.")
    endif()
  endif()
endif()

add_library(logitkit_cuda_runtime INTERFACE)
if(logitkit_cuda_mode STREQUAL "STANDIN")
  add_subdirectory(tests/cuda_standin)
  target_link_libraries(logitkit_cuda_runtime INTERFACE logitkit_cuda_standin)
  target_compile_definitions(logitkit_cuda_runtime INTERFACE LOGITKIT_WITH_CUDA=1)
  set(logitkit_cuda_architectures 90-real)
elseif(logitkit_cuda_mode)
  set(logitkit_cuda_mode ON)
  if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
    enable_language(CUDA)
  else()
    enable_language(CUDA)
    # Machine code for each generation, and sm_90's PTX for the GPUs that none of it fits.
    set(logitkit_cuda_architectures 75-real 80-real 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND logitkit_cuda_architectures 100-real 120-real)
    endif()
    set(CMAKE_CUDA_ARCHITECTURES "${logitkit_cuda_architectures}" CACHE STRING "CUDA architectures"
        FORCE)
  endif()
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS logitkit_cuda_oldest)
    message(FATAL_ERROR "logitkit needs CUDA ${logitkit_cuda_oldest} or later, but "
                        "${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}.")
  endif()
  # The library compares a GPU with this list, so a word such as "native" is spelt out.
  set(logitkit_cuda_architectures ${CMAKE_CUDA_ARCHITECTURES})
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "^(native|all|all-major)$")
    string(MAKE_C_IDENTIFIER ${CMAKE_CUDA_ARCHITECTURES} logitkit_word)
    string(TOUPPER ${logitkit_word} logitkit_word)
    set(logitkit_cuda_architectures ${CMAKE_CUDA_ARCHITECTURES_${logitkit_word}})
  endif()

  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # CMake learnt nvcc's C++20 flag only in 3.25.2.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  # Static, so that the library loads on a machine without CUDA.
  find_library(LOGITKIT_CUDART_LIBRARY cudart_static REQUIRED
               HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
  cmake_path(GET LOGITKIT_CUDART_LIBRARY PARENT_PATH logitkit_cuda_library_dir)
  target_link_libraries(logitkit_cuda_runtime INTERFACE
                        ${LOGITKIT_CUDART_LIBRARY} ${CMAKE_DL_LIBS} rt)
  target_include_directories(logitkit_cuda_runtime SYSTEM INTERFACE
                             ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(logitkit_cuda_runtime INTERFACE LOGITKIT_WITH_CUDA=1)
  set(logitkit_nvcc_flags --expt-relaxed-constexpr -Xcompiler=-ffp-contract=off)
  if(LOGITKIT_WERROR)
    # A kernel that spills registers fails the build.
    list(APPEND logitkit_nvcc_flags -Werror=all-warnings -Xptxas=--warn-on-spills)
  endif()
  target_compile_options(logitkit_cuda_runtime INTERFACE
                         "$<$<COMPILE_LANGUAGE:CUDA>:${logitkit_nvcc_flags}>")
else()
  set(logitkit_cuda_mode OFF)
  target_compile_definitions(logitkit_cuda_runtime INTERFACE LOGITKIT_WITH_CUDA=0)
endif()
message(STATUS "logitkit CUDA back end: ${logitkit_cuda_mode} ${logitkit_cuda_architectures}")
