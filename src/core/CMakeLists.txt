millrace_library(millrace_core
  SOURCES devices.cpp digest.cpp processes.cpp rig.cpp tensor.cpp
  LINKS millrace_support)
