# check_layer and check_loss.
millrace_library(millrace_layer_check SOURCES check.cpp numbers.cpp rules.cpp subject.cpp
  LINKS millrace_train millrace_backend)
target_compile_options(millrace_layer_check PRIVATE $<$<CONFIG:Release>:-O1>)
