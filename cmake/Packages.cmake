# Settings for CPack, which makes a tarball and a .deb of what Install.cmake lays out.

set(MILLRACE_PACKAGE_CONTACT "Unspecified" CACHE STRING "The .deb's maintainer: Name <address>")

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_CONTACT "${MILLRACE_PACKAGE_CONTACT}")
set(CPACK_PACKAGE_FILE_NAME millrace-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DESCRIPTION
  "Millrace compiles a training step into a static, verified program and runs it.
This package holds the program, the library, its headers and the manual.\n")
if(MILLRACE_HAS_CUDA)
  string(APPEND CPACK_PACKAGE_DESCRIPTION
    "It needs cuDNN 9 and NCCL 2, also to run on the CPU, and cuBLAS 13 for GPUs.")
else()
  string(APPEND CPACK_PACKAGE_DESCRIPTION "It was built without CUDA, and runs on the CPU only.")
endif()
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_SOURCE_IGNORE_FILES "/[.]git/" "^${PROJECT_SOURCE_DIR}/build[^/]*/")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
if(MILLRACE_HAS_MPI)
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS mpi-default-bin)
endif()

set(CPACK_MILLRACE_CUDA_LIBRARIES ${MILLRACE_CUDA_LIBRARIES})
set(CPACK_MILLRACE_CUDA_VERSION ${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/VendorDepends.cmake)

include(CPack)
