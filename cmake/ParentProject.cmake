# Copes with what a parent project passes down through add_subdirectory. Nothing here reaches back
# up to it. Sets MILLRACE_FMT, the target to link for fmt.

# A parent's own fmt is usually an archive that cannot be a part of a shared library.
if(TARGET fmt::fmt-header-only)
  set(MILLRACE_FMT fmt::fmt-header-only)
else()
  set(MILLRACE_FMT fmt::fmt)
endif()

# The linker's version script chooses what the library exports, and cannot bring back a symbol that
# the compiler hid.
get_directory_property(inherited_options COMPILE_OPTIONS)
if("${CMAKE_CXX_VISIBILITY_PRESET} ${CMAKE_CXX_FLAGS} ${inherited_options}" MATCHES "hidden")
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fvisibility=default>)
endif()
