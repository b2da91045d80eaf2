millrace_library(millrace_train
  SOURCES agreement.cpp average.cpp batch.cpp batch_ring.cpp checkpoint.cpp checkpoint_file.cpp
          ensemble.cpp evaluation.cpp harvest.cpp labels.cpp own_loop.cpp shared_times.cpp single_pass.cpp step_result.cpp
          tracer.cpp trainer.cpp training_state.cpp weights.cpp
  LINKS millrace_runtime millrace_data)
# These run once a step at most, and optimising nlohmann/json would triple the time to compile them.
millrace_library(millrace_training_loop
  SOURCES best_weights.cpp checkpointer.cpp classifier.cpp classify.cpp data_wait.cpp
          description.cpp loop.cpp onnx_source.cpp placement.cpp run_log.cpp run_schedule.cpp score.cpp stepper.cpp
          stop_vote.cpp
  LINKS millrace_train millrace_backend millrace_onnx)
target_compile_options(millrace_training_loop PRIVATE -O0)
set_target_properties(millrace_training_loop PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
