# Cases for every primitive, and the means to run one on a device. The backends' tests compare the
# results with a float64 reference.
millrace_library(millrace_checks
  SOURCES cases.cpp call.cpp calls_groups.cpp calls_norm.cpp calls_plain.cpp calls_training.cpp
    calls_weighted.cpp runner.cpp
  LINKS millrace_core)
target_compile_options(millrace_checks PRIVATE $<$<CONFIG:Release>:-O1>) # Halves its build time.

millrace_library(millrace_selftest SOURCES links.cpp selftest.cpp
  LINKS millrace_checks millrace_backend)
target_compile_options(millrace_selftest PRIVATE $<$<CONFIG:Release>:-O1>)
