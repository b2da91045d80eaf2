set(sources commands_test.cpp eval_test.cpp measuring_test.cpp planner_test.cpp process.cpp
  refusal_test.cpp train_test.cpp)
list(APPEND sources advice_test.cpp ensemble_test.cpp images_test.cpp outputs_test.cpp scaling_test.cpp
  weights_test.cpp)
set(programs MILLRACE_PROGRAM="$<TARGET_FILE:millrace_main>")
if(TARGET millrace_simgpu)
  millrace_program(millrace_simgpu_main millrace-simgpu simgpu_main.cpp
    millrace_host millrace_simgpu)
  list(APPEND sources simgpu_test.cpp)
  list(APPEND programs MILLRACE_SIMGPU_PROGRAM="$<TARGET_FILE:millrace_simgpu_main>")
  list(APPEND programs MILLRACE_NVML_DIR="$<TARGET_FILE_DIR:simgpu_nvml>")
  add_dependencies(millrace_simgpu_main simgpu_nvml)
endif()

millrace_test(cli_test SOURCES ${sources} LINKS millrace_data PNG::PNG util)
target_compile_definitions(cli_test PRIVATE ${programs})
add_dependencies(cli_test millrace_programs)

if(TARGET millrace_simgpu)
  set_tests_properties(cli_test PROPERTIES ENVIRONMENT GTEST_FILTER=-*.ResNet50*)
  add_test(NAME resnet50_on_photos COMMAND cli_test --gtest_filter=*.ResNet50*)
  set_tests_properties(resnet50_on_photos PROPERTIES LABELS full TIMEOUT 1200)
endif()

millrace_test(cli_checkpoint_test SOURCES checkpoint_test.cpp formats_test.cpp process.cpp
  LINKS millrace millrace_test_support nlohmann_json::nlohmann_json util)
target_compile_definitions(cli_checkpoint_test PRIVATE ${programs})
add_dependencies(cli_checkpoint_test millrace_programs)
