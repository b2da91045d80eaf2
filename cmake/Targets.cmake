# Helpers that give every target of the project the same settings.

function(millrace_warnings target)
  set(warnings -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
  if(MILLRACE_WERROR)
    list(APPEND warnings -Werror)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    list(APPEND warnings -Wno-restrict) # GCC bug 105329: false reports inside std::string.
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
endfunction()

# Warnings, include paths and unity batches. The batches keep a full build, and clang-tidy, within
# minutes on two cores; so names in anonymous namespaces must differ within a target.
function(millrace_defaults target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  millrace_warnings(${target})
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
endfunction()

# millrace_library(name SOURCES ... LINKS ...)
function(millrace_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_library(${target} STATIC ${arg_SOURCES})
  millrace_defaults(${target})
  target_link_libraries(${target} PUBLIC ${arg_LINKS})
  set_property(GLOBAL APPEND PROPERTY MILLRACE_LIBRARIES ${target})
endfunction()

# Test code is compiled without optimisation, which takes a third of the time.
function(millrace_test_defaults target)
  millrace_defaults(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${target} PRIVATE -O0)
  target_compile_definitions(${target} PRIVATE MILLRACE_TESTS_DIR="${PROJECT_SOURCE_DIR}/tests")
endfunction()

# millrace_test_objects(name SOURCES ... LINKS ...): tests that several programs link.
function(millrace_test_objects target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_library(${target} OBJECT ${arg_SOURCES})
  millrace_test_defaults(${target})
  target_link_libraries(${target} PUBLIC ${arg_LINKS} GTest::gmock)
endfunction()

# millrace_test(name SOURCES ... LINKS ... [LABELS ...]): a GoogleTest program, as one CTest test.
# Those labelled `full` run only under `./run test --full`.
function(millrace_test target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS;LABELS")
  add_executable(${target} ${arg_SOURCES})
  millrace_test_defaults(${target})
  target_link_libraries(${target} PRIVATE ${arg_LINKS} GTest::gmock_main)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${target} COMMAND ${target} --gtest_brief=1)
  set_tests_properties(${target} PROPERTIES LABELS "${arg_LABELS}" TIMEOUT 1200)
endfunction()
