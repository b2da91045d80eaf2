# Cases for every primitive, and the means to run one on a device. The backends' tests compare the
# results with a float64 reference.
millrace_library(millrace_checks
  SOURCES cases.cpp job.cpp jobs_plain.cpp jobs_training.cpp jobs_weighted.cpp rig.cpp
  LINKS millrace_core)
target_compile_options(millrace_checks PRIVATE $<$<CONFIG:Release>:-O1>) # Halves its build time.

millrace_library(millrace_selftest SOURCES links.cpp selftest.cpp
  LINKS millrace_checks millrace_backend)
target_compile_options(millrace_selftest PRIVATE $<$<CONFIG:Release>:-O1>)
