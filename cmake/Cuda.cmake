# Resolves LOGITKIT_CUDA into logitkit_cuda_mode (ON, OFF or STANDIN) and the target
# logitkit_cuda_runtime, which is empty when the mode is OFF.
set(logitkit_cuda_mode ${LOGITKIT_CUDA})
if(LOGITKIT_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(logitkit_cuda_mode OFF)
  if(CMAKE_CUDA_COMPILER)
    find_package(CUDAToolkit 12 QUIET)  # The first with C++20.
    if(CUDAToolkit_FOUND)
      set(logitkit_cuda_mode ON)
    endif()
  endif()
endif()

add_library(logitkit_cuda_runtime INTERFACE)
if(logitkit_cuda_mode STREQUAL "STANDIN")
  add_subdirectory(tests/cuda_standin)
  target_link_libraries(logitkit_cuda_runtime INTERFACE logitkit_cuda_standin)
  target_compile_definitions(logitkit_cuda_runtime INTERFACE LOGITKIT_WITH_CUDA=1)
elseif(logitkit_cuda_mode)
  set(logitkit_cuda_mode ON)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # And PTX for later GPUs.
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # CMake learnt nvcc's C++20 flag only in 3.25.2.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  # Static, so that the library loads on a machine without CUDA.
  target_link_libraries(logitkit_cuda_runtime INTERFACE CUDA::cudart_static)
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
message(STATUS "logitkit CUDA back end: ${logitkit_cuda_mode}")
