millrace_library(millrace_train
  SOURCES agreement.cpp average.cpp batch.cpp batch_ring.cpp checkpoint.cpp checkpoint_file.cpp
          engine.cpp ensemble.cpp evaluation.cpp own_loop.cpp single_pass.cpp pretrained.cpp tracer.cpp
          trainer.cpp training_state.cpp
  LINKS millrace_runtime millrace_data)
