millrace_library(millrace_runtime
  SOURCES eager_launcher.cpp executor.cpp graph_launcher.cpp groups.cpp local_part.cpp parallel_copy.cpp resources.cpp
          result_gather.cpp weights.cpp
  LINKS millrace_plan)
