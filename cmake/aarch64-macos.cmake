# Cross-compiles for Apple silicon with zig, which carries macOS's C headers and needs no Apple SDK.
# The environment variable ZIG names the program. Nothing that it builds can run here.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)

# CMake wants each tool as one program, and zig has them as its subcommands.
function(logitkit_zig_tool variable name)
  set(tool ${CMAKE_BINARY_DIR}/zig/${name})
  list(JOIN ARGN " " flags)
  file(CONFIGURE OUTPUT ${tool} @ONLY CONTENT [[
#!/bin/sh
# zig's linker lacks three things that nanobind asks for: stripping local symbols, a bundle, and a
# file that lists the symbols which Python will supply.
for argument; do
  shift
  case $argument in
    -Wl,-x) continue ;;
    -bundle) argument=-shared ;;
    -Wl,@*) argument=-Wl,-undefined,dynamic_lookup ;;
  esac
  set -- "$@" "$argument"
done
exec "$ZIG" @name@ @flags@ "$@"
]])
  file(CHMOD ${tool} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  set(${variable} ${tool} CACHE FILEPATH "")
endfunction()

logitkit_zig_tool(CMAKE_C_COMPILER cc -target aarch64-macos.13.3)
logitkit_zig_tool(CMAKE_CXX_COMPILER c++ -target aarch64-macos.13.3)
logitkit_zig_tool(CMAKE_AR ar)
logitkit_zig_tool(CMAKE_RANLIB ranlib)
# CMake insists on this tool, but calls it only to change a library's run path.
set(CMAKE_INSTALL_NAME_TOOL /bin/false CACHE FILEPATH "")

# Nothing of this machine's may be used, so LOGITKIT_HIGHWAY_INCLUDE_DIR must not be /usr/include.
set(CMAKE_FIND_ROOT_PATH ${CMAKE_BINARY_DIR}/zig)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_DISABLE_FIND_PACKAGE_GTest TRUE)
