# What `cmake --install` installs: the libraries, the headers, a CMake package and a pkg-config
# file. None of them names the prefix, so an installation can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS logitkit EXPORT logitkit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/logitkit TYPE INCLUDE)

# The shared library needs nothing of its users' build, so its exported target is the whole package.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/logitkit)
install(EXPORT logitkit NAMESPACE logitkit:: FILE logitkitConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(logitkitConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/logitkitConfigVersion.cmake DESTINATION ${package_folder})

# The static library is for the Rust crate and for `pkg-config --static`.
add_library(logitkit_static STATIC $<TARGET_OBJECTS:logitkit_objects>)
set_target_properties(logitkit_static PROPERTIES OUTPUT_NAME logitkit LINKER_LANGUAGE CXX)
install(TARGETS logitkit_static)

set(cxx_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER cxx_runtime INCLUDE REGEX "c\\+\\+")
if(APPLE)
  set(cxx_runtime c++)  # It is the only one there, and not every compiler reports it.
endif()
set(private_libraries ${cxx_runtime} m pthread ${CMAKE_DL_LIBS})
set(private_folders "")
if(logitkit_cuda_mode STREQUAL "ON")
  list(PREPEND private_libraries cudart_static rt)
  set(private_folders -L${logitkit_cuda_library_dir})
elseif(logitkit_cuda_mode STREQUAL "STANDIN")
  target_sources(logitkit_static PRIVATE $<TARGET_OBJECTS:logitkit_cuda_standin>)
endif()
list(TRANSFORM private_libraries PREPEND -l)
string(JOIN " " pc_private ${private_folders} ${private_libraries})
file(RELATIVE_PATH pc_includedir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT logitkit.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@pc_includedir@

Name: logitkit
Description: Cross-entropy and the other operators where token ids meet tensors
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -llogitkit
Libs.private: @pc_private@
]])
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/logitkit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
