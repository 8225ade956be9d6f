# Takes the place of the CUDA toolkit when LOGITKIT_CUDA is STANDIN.
add_library(logitkit_cuda_standin STATIC fiber.cpp grid.cpp runtime.cpp)
target_include_directories(logitkit_cuda_standin PUBLIC include)
# `#pragma unroll` is for nvcc. GCC does not know it, and clang warns where it cannot follow it.
target_compile_options(logitkit_cuda_standin INTERFACE -Wno-unknown-pragmas
                       $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>)
target_link_libraries(logitkit_cuda_standin PRIVATE logitkit_settings)
