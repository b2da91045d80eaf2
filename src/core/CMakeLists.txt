millrace_library(millrace_core SOURCES devices.cpp processes.cpp tensor.cpp text.cpp
  LINKS ${MILLRACE_FMT})
