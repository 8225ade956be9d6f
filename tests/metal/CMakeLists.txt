# Libraries that run the Metal source on the host. The tests load one as their launcher.
set(cuda_standin ${PROJECT_SOURCE_DIR}/tests/cuda_standin)
add_library(logitkit_metal_host OBJECT standin/launcher.cpp ${cuda_standin}/fiber.cpp ${cuda_standin}/grid.cpp)
target_include_directories(logitkit_metal_host PUBLIC standin ${cuda_standin} ${cuda_standin}/include)
target_link_libraries(logitkit_metal_host PUBLIC logitkit_settings)

# `folder` holds the logitkit.metal to compile.
function(add_metal_standin name folder)
  add_library(${name} MODULE ${ARGN} standin/kernels.cpp)
  target_include_directories(${name} PRIVATE ${folder})
  target_compile_options(${name} PRIVATE -O1 -fno-strict-aliasing -Wno-attributes -Wno-unknown-pragmas)
  target_link_libraries(${name} PRIVATE logitkit_metal_host)
endfunction()

add_metal_standin(metal_standin ${logitkit_metal_dir})

# test_mutants.py writes a faulty source here, and builds this target.
set(mutant ${CMAKE_CURRENT_BINARY_DIR}/mutant)
configure_file(${logitkit_metal_dir}/logitkit.metal ${mutant}/logitkit.metal COPYONLY)
add_metal_standin(metal_mutant ${mutant} EXCLUDE_FROM_ALL)
