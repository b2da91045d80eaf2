# Copes with what a parent project passes down through add_subdirectory. Nothing here reaches back
# up to it. Sets MILLRACE_FMT, the target to link for fmt.

# A parent's own fmt is usually an archive that cannot be a part of a shared library.
if(TARGET fmt::fmt-header-only)
  set(MILLRACE_FMT fmt::fmt-header-only)
else()
  set(MILLRACE_FMT fmt::fmt)
endif()

get_directory_property(inherited_options COMPILE_OPTIONS)
if(inherited_options)
  # They are meant for the parent's compiler. nvcc refuses -Werror, for one.
  set_directory_properties(PROPERTIES
    COMPILE_OPTIONS "$<$<COMPILE_LANGUAGE:CXX>:${inherited_options}>")
endif()
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
string(APPEND inherited_options " ${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${build_type}}")

# The linker's version script chooses what the library exports, and cannot bring back a symbol that
# the compiler hid.
if("${CMAKE_CXX_VISIBILITY_PRESET} ${inherited_options}" MATCHES "hidden")
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fvisibility=default>)
endif()

# These would reorder sums, and remove the checks for values that are not finite.
if(inherited_options MATCHES "-Ofast|-f(fast|finite|unsafe|associative)-math")
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math>)
endif()
if(CMAKE_CUDA_FLAGS MATCHES "use_fast_math")
  string(REGEX REPLACE "--?use_fast_math" "" CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS}")
endif()

# A parent's choice of warnings must not fail a build that it cannot correct.
if(NOT PROJECT_IS_TOP_LEVEL AND NOT MILLRACE_WERROR)
  set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
  if(inherited_options MATCHES "-W|-pedantic")
    add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-w>)
  endif()
endif()
