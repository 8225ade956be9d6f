# Compiler settings for everything built in this project. None of them reaches a user's targets.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

option(LOGITKIT_NATIVE "Compile for this processor's best SIMD target alone, which is quicker" OFF)

set(logitkit_cxx_flags
    -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi
    # A result's bits must not depend on where the compiler chooses to fuse a multiply and an add.
    -ffp-contract=off
    # These two change no value, and let loops with selections and square roots vectorise.
    -fno-trapping-math -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  list(APPEND logitkit_cxx_flags -Wno-bitwise-instead-of-logical)  # Deliberate in vector loops.
endif()
if(LOGITKIT_NATIVE)
  list(APPEND logitkit_cxx_flags -march=native -DLOGITKIT_NATIVE)
endif()
if(LOGITKIT_WERROR)
  list(APPEND logitkit_cxx_flags -Werror)
endif()

add_library(logitkit_settings INTERFACE)
target_compile_options(logitkit_settings INTERFACE
                       "$<$<COMPILE_LANGUAGE:CXX>:${logitkit_cxx_flags}>")
target_include_directories(logitkit_settings INTERFACE
                           ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

if(LOGITKIT_SANITIZE)
  add_compile_options(-fsanitize=${LOGITKIT_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${LOGITKIT_SANITIZE})
endif()
