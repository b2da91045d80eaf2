# What `cmake --install` lays out. Its parts refer to each other by relative paths, so it can move.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# An installed binary looks for libraries in its own prefix, then where the build found them: a
# conda or pip install of cuDNN is unknown to the loader. CMAKE_INSTALL_RPATH replaces all that.
function(millrace_install_rpath target folder)
  if(DEFINED CMAKE_INSTALL_RPATH)
    return()
  endif()
  file(RELATIVE_PATH to_libraries ${folder} ${CMAKE_INSTALL_FULL_LIBDIR})
  set(folders "$ORIGIN/${to_libraries}")
  # CMake leaves out folders under the project's sources, where virtual environments tend to be.
  foreach(library IN LISTS MILLRACE_CUDA_LIBRARIES)
    cmake_path(GET library PARENT_PATH parent)
    list(APPEND folders ${parent})
  endforeach()
  list(REMOVE_DUPLICATES folders)
  list(REMOVE_ITEM folders ${CMAKE_PLATFORM_IMPLICIT_LINK_DIRECTORIES}
    /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
  set_target_properties(${target} PROPERTIES
    INSTALL_RPATH "${folders}" INSTALL_RPATH_USE_LINK_PATH ON)
  # Else CMake keeps room for it with empty entries, which the loader takes for the current folder.
  set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ${PROJECT_IS_TOP_LEVEL})
endfunction()

millrace_install_rpath(millrace_shared ${CMAKE_INSTALL_FULL_LIBDIR})
install(TARGETS millrace_shared EXPORT millrace INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/millrace TYPE INCLUDE)

if(MILLRACE_PROGRAM)
  millrace_install_rpath(millrace_main ${CMAKE_INSTALL_FULL_BINDIR})
  install(TARGETS millrace_main)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/millrace)
# Not directly in the build folder, where find_package would take it for a package.
set(staged ${PROJECT_BINARY_DIR}/package-files)
install(EXPORT millrace NAMESPACE millrace:: FILE millraceTargets.cmake
  DESTINATION ${package_folder})
configure_file(cmake/millraceConfig.cmake.in ${staged}/millraceConfig.cmake @ONLY)
write_basic_package_version_file(${staged}/millraceConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${staged}/ DESTINATION ${package_folder})

# CMAKE_INSTALL_DOCDIR would be the parent project's.
set(doc_folder ${CMAKE_INSTALL_DATAROOTDIR}/doc/millrace)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md LICENSE DESTINATION ${doc_folder})
install(DIRECTORY docs DESTINATION ${doc_folder} REGEX "/examples/build[^/]*$" EXCLUDE)
