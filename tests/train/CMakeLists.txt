millrace_test_objects(runtime_helpers SOURCES training.cpp LINKS millrace_host millrace_test_networks)
millrace_test_objects(runtime_suite
  SOURCES ensemble_test.cpp fusion_test.cpp gradient_test.cpp groups_test.cpp norm_rows_test.cpp
          own_loop_test.cpp pipeline_test.cpp recipe_test.cpp schedule_file_test.cpp schedule_test.cpp
          sharding_test.cpp timing_test.cpp trainer_test.cpp
  LINKS millrace_host millrace_test_networks)
target_sources(runtime_suite PRIVATE checkpoint_test.cpp)

millrace_test(runtime_suite_cpu
  SOURCES checkpoint_file_test.cpp host_timing_test.cpp host_views_test.cpp loop_test.cpp on_cpu.cpp
  LINKS runtime_suite runtime_helpers millrace)

if(MILLRACE_HAS_CUDA)
  millrace_test(runtime_suite_gpu SOURCES on_cuda.cpp LINKS runtime_suite runtime_helpers millrace)
  set_tests_properties(runtime_suite_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "no usable GPU")
endif()
if(TARGET millrace_simgpu)
  millrace_test(runtime_suite_simgpu SOURCES on_cuda.cpp
    LINKS runtime_suite runtime_helpers millrace_simgpu)
  set_tests_properties(runtime_suite_simgpu PROPERTIES FAIL_REGULAR_EXPRESSION "SKIPPED")

  millrace_test(simulated_test
    SOURCES on_cuda.cpp simulated_cost_test.cpp simulated_failure_test.cpp simulated_order_test.cpp
            simulated_precision_test.cpp simulated_ensemble_test.cpp simulated_embedding_test.cpp
    LINKS runtime_helpers millrace_simgpu)
  add_test(NAME every_call_fails COMMAND simulated_test --gtest_filter=*AFailureOfAnyCall*)
  set_tests_properties(every_call_fails PROPERTIES LABELS full ENVIRONMENT MILLRACE_FAILURE_STRIDE=1)
endif()

# These skip without files from outside, which the simulated suite must not, so they stand apart.
millrace_test_objects(pytorch_schedules SOURCES pytorch_schedules_test.cpp
  LINKS millrace_host millrace_test_networks)
millrace_test(pytorch_schedules_cpu SOURCES on_cpu.cpp
  LINKS pytorch_schedules runtime_helpers millrace)
set_tests_properties(pytorch_schedules_cpu PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")
if(TARGET millrace_simgpu)
  millrace_test(pytorch_schedules_simgpu SOURCES on_cuda.cpp
    LINKS pytorch_schedules runtime_helpers millrace_simgpu)
  set_tests_properties(pytorch_schedules_simgpu PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")
endif()
