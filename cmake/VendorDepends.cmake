# Read by CPack. Names NVIDIA's libraries in the .deb, which dpkg-shlibdeps may pass over.
#
# One that dpkg installed is a dependency. One from a tarball, conda or pip cannot be: the .deb
# would not install on the machine that built it. NVIDIA's package of it is recommended instead.
if(NOT CPACK_GENERATOR STREQUAL "DEB" OR NOT CPACK_MILLRACE_CUDA_LIBRARIES)
  return()
endif()

set(vendor_packages libcublas-${CPACK_MILLRACE_CUDA_VERSION} libcudnn9-cuda-13 libnccl2)
set(depends)
set(recommends)
foreach(library vendor_package IN ZIP_LISTS CPACK_MILLRACE_CUDA_LIBRARIES vendor_packages)
  file(REAL_PATH "${library}" file)
  execute_process(COMMAND dpkg-query --search "${file}" OUTPUT_VARIABLE owner ERROR_QUIET)
  if(owner MATCHES "^([a-z0-9.+-]+):")
    list(APPEND depends ${CMAKE_MATCH_1})
  else()
    list(APPEND recommends ${vendor_package})
  endif()
endforeach()
list(JOIN depends ", " CPACK_DEBIAN_PACKAGE_DEPENDS)
list(JOIN recommends ", " CPACK_DEBIAN_PACKAGE_RECOMMENDS)
