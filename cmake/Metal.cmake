# Joins the Metal kernels and the rules that they share with the other back ends into one source,
# which a host framework compiles at run time. It writes ${logitkit_metal_dir}/logitkit.metal for the
# tests, and source.cpp, which holds the same text for the library.
set(logitkit_metal_dir ${PROJECT_BINARY_DIR}/metal)

block()
  set(kernels ${PROJECT_SOURCE_DIR}/src/backends/metal/kernels)
  set(rules ${PROJECT_SOURCE_DIR}/src/rules)
  set(parts numbers threads tensors check_indices lookup masked_select rows argmax softmax targets
            cross_entropy token_logprobs linear_cross_entropy compare entry_points)
  list(TRANSFORM parts REPLACE ".+" "${kernels}/\\0.metal")
  list(PREPEND parts ${kernels}/arguments.h ${rules}/ids.h ${rules}/formulas.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernels}/prelude.metal ${parts})

  file(READ ${kernels}/prelude.metal source)
  foreach(part IN LISTS parts)
    file(READ ${part} text)
    string(REGEX REPLACE "#(include|pragma once)[^\n]*" "" text "${text}")
    # With this a compiler's message names the file and the line.
    cmake_path(GET part FILENAME name)
    string(APPEND source "#line 1 \"${name}\"\n${text}")
  endforeach()

  file(CONFIGURE OUTPUT ${logitkit_metal_dir}/logitkit.metal CONTENT "@source@" @ONLY)
  file(CONFIGURE OUTPUT ${logitkit_metal_dir}/source.cpp @ONLY CONTENT [[
namespace logitkit::metal {
extern const char* const kSource = R"metal(@source@)metal";
}
]])
endblock()
