millrace_library(millrace_measure
  SOURCES choose_plan.cpp links.cpp profiler.cpp scaling.cpp scaling_account.cpp
          scaling_diagnosis.cpp sweep.cpp timing.cpp
  LINKS millrace_training_loop)
