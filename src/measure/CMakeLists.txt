millrace_library(millrace_measure
  SOURCES links.cpp profiler.cpp scaling.cpp scaling_account.cpp scaling_diagnosis.cpp
  LINKS millrace_train millrace_backend)
