# libmillrace.so, linked from the objects of every millrace_library so far.
#
# It is shared so that its dependencies are its own business. Whoever links it needs no CUDA
# compiler and none of their headers, and may bring another fmt or another CUDA runtime.

get_property(objects GLOBAL PROPERTY MILLRACE_LIBRARIES)
list(TRANSFORM objects REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>")
add_library(millrace_shared SHARED ${objects})
add_library(millrace::millrace ALIAS millrace_shared)

target_compile_features(millrace_shared INTERFACE cxx_std_20)
# For a user's own kernels. CMake before 3.25.2 does not know that nvcc has C++20.
target_compile_options(millrace_shared INTERFACE $<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-std=c++20>)
target_include_directories(millrace_shared
  INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(millrace_shared PRIVATE millrace)

# It exports the public API alone: the classes and functions that lie directly in namespace
# millrace, and the built-in models. In a mangled name each part follows its length, and a
# function's name is ended by E or B, where an inner namespace's would be followed by a digit.
set(patterns "_ZN8millrace6models*;")
foreach(start _ZN _ZNK _ZNR _ZNO _ZNKR _ZTIN _ZTSN _ZTVN)
  list(APPEND patterns "${start}8millrace[0-9][A-Z]*; ${start}8millrace[0-9][0-9][A-Z]*;")
endforeach()
foreach(length RANGE 1 40)
  string(REPEAT ? ${length} name)
  list(APPEND patterns "_ZN8millrace${length}${name}[EB]*;")
endforeach()
string(REPLACE ";;" ";\n" patterns "${patterns}")
set(exports ${PROJECT_BINARY_DIR}/exports.map)
file(CONFIGURE OUTPUT ${exports} CONTENT "{\nglobal:\n${patterns}\nlocal: *;\n};\n")
target_link_options(millrace_shared PRIVATE "LINKER:--version-script=${exports}")
# Sources stay compatible between minor versions. Binaries do not, because structs gain fields.
set_target_properties(millrace_shared PROPERTIES
  OUTPUT_NAME millrace EXPORT_NAME millrace LINKER_LANGUAGE CXX LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
