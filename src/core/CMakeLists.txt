millrace_library(millrace_core
  SOURCES devices.cpp digest.cpp peers.cpp processes.cpp rig.cpp tensor.cpp
  LINKS millrace_support)
