# Millrace as other projects get it: the examples, the installed package, the .deb, and as a
# subproject.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# The C++ examples. Those with kernels are built in tests/custom, and by installed_examples.
add_subdirectory(${PROJECT_SOURCE_DIR}/docs/examples ${PROJECT_BINARY_DIR}/examples)
get_directory_property(examples DIRECTORY ${PROJECT_SOURCE_DIR}/docs/examples BUILDSYSTEM_TARGETS)
foreach(example IN LISTS examples)
  millrace_warnings(${example})
  target_compile_options(${example} PRIVATE -O0)
  add_test(NAME ${example} COMMAND ${example} WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
  set_tests_properties(${example} PROPERTIES TIMEOUT 300)
endforeach()

# package_test(name script [CLASS...])
function(package_test name script)
  add_test(NAME ${name}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT MILLRACE_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 1800)
endfunction()

package_test(manual_links links_test.py)
package_test(include_direction includes_test.py)
package_test(find_modules find_modules_test.py)
package_test(add_subdirectory subproject_test.py AddSubdirectory)
package_test(fetch_content subproject_test.py FetchContent)
set_tests_properties(add_subdirectory fetch_content PROPERTIES LABELS full)

if(MILLRACE_INSTALL AND MILLRACE_PROGRAM)
  package_test(installed_package installed_test.py FindPackage)
  package_test(installed_headers installed_test.py Headers)
  package_test(installed_examples installed_test.py Examples)
  package_test(deb_and_tarball cpack_test.py)
  set_tests_properties(installed_headers installed_examples PROPERTIES LABELS full)
  set_tests_properties(installed_package installed_headers installed_examples deb_and_tarball
    PROPERTIES RESOURCE_LOCK install_manifest)
endif()
