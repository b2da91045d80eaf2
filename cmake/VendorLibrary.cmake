# What the find modules of NVIDIA's separately installed libraries share.
include_guard(GLOBAL)

# Sets <name>_INCLUDE_DIR and <name>_LIBRARY. It looks in <name>_ROOT and CMAKE_PREFIX_PATH, beside
# the toolkit, in the active conda environment, in the system's folders, and last in the `nvidia`
# package of the python3 on PATH, whose libraries have only their versioned names.
function(millrace_find_vendor_library name header library major)
  # A new <name>_ROOT starts the search again, which the cache would otherwise answer.
  set(root "${${name}_ROOT}$ENV{${name}_ROOT}")
  if(root AND DEFINED MILLRACE_${name}_ROOT AND NOT root STREQUAL MILLRACE_${name}_ROOT)
    unset(${name}_INCLUDE_DIR CACHE)
    unset(${name}_LIBRARY CACHE)
  endif()
  if(root OR NOT DEFINED MILLRACE_${name}_ROOT)
    set(MILLRACE_${name}_ROOT "${root}" CACHE INTERNAL "The root of the last search")
  endif()

  set(hints ${CUDAToolkit_LIBRARY_ROOT} ${CUDAToolkit_TARGET_DIR} $ENV{CONDA_PREFIX})
  list(PREPEND hints ${${name}_ROOT} $ENV{${name}_ROOT})
  if(CUDAToolkit_BIN_DIR)
    list(APPEND hints ${CUDAToolkit_BIN_DIR}/..)
  endif()
  find_path(${name}_INCLUDE_DIR ${header} HINTS ${hints} PATH_SUFFIXES include)
  if(NOT ${name}_INCLUDE_DIR)
    execute_process(COMMAND python3 -c "import nvidia; print(';'.join(nvidia.__path__))"
      OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    find_path(${name}_INCLUDE_DIR ${header} HINTS ${packages}
      PATH_SUFFIXES ${library}/include cu13/include NO_DEFAULT_PATH)
  endif()
  if(${name}_INCLUDE_DIR)
    # The library beside the header comes first, so that the two are of one version.
    list(PREPEND hints ${${name}_INCLUDE_DIR}/..)
  endif()
  find_library(${name}_LIBRARY NAMES ${library} lib${library}.so.${major} NAMES_PER_DIR
    HINTS ${hints} PATH_SUFFIXES lib lib64)
  mark_as_advanced(${name}_INCLUDE_DIR ${name}_LIBRARY)
endfunction()

# Sets `result` to the values of the given macros in a header, joined by dots.
function(millrace_header_version result header)
  set(parts)
  if(EXISTS "${header}")
    foreach(macro IN LISTS ARGN)
      file(STRINGS "${header}" line REGEX "^#define ${macro} +[0-9]+" LIMIT_COUNT 1)
      string(REGEX REPLACE "^#define ${macro} +([0-9]+).*" "\\1" number "${line}")
      list(APPEND parts ${number})
    endforeach()
  endif()
  list(JOIN parts "." version)
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

function(millrace_import_vendor_library target name)
  if(${name}_FOUND AND NOT TARGET ${target})
    add_library(${target} SHARED IMPORTED)
    set_target_properties(${target} PROPERTIES
      IMPORTED_LOCATION "${${name}_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${${name}_INCLUDE_DIR}")
  elseif(NOT ${name}_FOUND AND ${name}_LIBRARY AND ${name}_INCLUDE_DIR)
    # Too old. Left in the cache, it would win over the one that the user installs next.
    unset(${name}_LIBRARY CACHE)
    unset(${name}_INCLUDE_DIR CACHE)
  endif()
endfunction()
