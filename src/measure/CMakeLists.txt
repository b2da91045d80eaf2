millrace_library(millrace_measure
  SOURCES choose_plan.cpp layers.cpp links.cpp profiler.cpp scaling.cpp scaling_account.cpp
          scaling_diagnosis.cpp sweep.cpp sweep_points.cpp timing.cpp
  LINKS millrace_training_loop)
