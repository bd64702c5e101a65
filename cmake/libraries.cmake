# The shared and static libraries, and all that `cmake --install` puts beside them.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_library(fusewright SHARED $<TARGET_OBJECTS:objects>)
add_library(fusewright_static STATIC $<TARGET_OBJECTS:objects>)
set_target_properties(fusewright PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
set_target_properties(fusewright_static PROPERTIES OUTPUT_NAME fusewright EXPORT_NAME static)
foreach(library fusewright fusewright_static)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE pthread ${CMAKE_DL_LIBS} m)
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fusewright)
install(TARGETS fusewright fusewright_static EXPORT fusewright)
install(TARGETS fusewright-run)
install(FILES include/fusewright.h TYPE INCLUDE)
install(EXPORT fusewright NAMESPACE fusewright:: FILE fusewrightConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(fusewrightConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/fusewrightConfigVersion.cmake DESTINATION ${package_folder})

# Its paths are relative to itself, so that `cmake --install --prefix` can put it anywhere.
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/fusewright.pc.in fusewright.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fusewright.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
