millrace_library(millrace_runtime
  SOURCES agreement.cpp average.cpp batch.cpp batch_ring.cpp dispatcher.cpp engine.cpp ensemble.cpp
          evaluation.cpp executor.cpp launcher.cpp link_timing.cpp machine.cpp mailbox.cpp
          own_loop.cpp parallel_copy.cpp profile_file.cpp profiler.cpp schedule_file.cpp tracer.cpp trainer.cpp
          weights.cpp pass_rig.cpp
  LINKS millrace_plan millrace_data)
target_sources(millrace_runtime PRIVATE
  checkpoint.cpp checkpoint_file.cpp pretrained.cpp training_state.cpp)
