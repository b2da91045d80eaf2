find_package(CLI11 REQUIRED)

# All but main, so that the tests can link the same code to the simulated GPU.
millrace_library(millrace_cli
  SOURCES console.cpp interrupt.cpp job.cpp profiling.cpp program.cpp ranks.cpp report.cpp
          commands/bench.cpp commands/devices.cpp commands/eval.cpp commands/export.cpp commands/plan.cpp
          commands/predict.cpp commands/scaling.cpp commands/selftest.cpp commands/sweep.cpp
          commands/train.cpp flags/groups.cpp flags/parser.cpp flags/resume.cpp flags/stored_run.cpp
  LINKS millrace_host CLI11::CLI11 ${MILLRACE_FMT} nlohmann_json::nlohmann_json)
target_compile_definitions(millrace_cli PRIVATE MILLRACE_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and optimising CLI11 and nlohmann/json would triple the time to compile.
target_compile_options(millrace_cli PRIVATE -O0)
set_target_properties(millrace_cli PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(flags/parser.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_custom_target(millrace_programs)

# millrace_program(target name main LINKS...): leaves bin/name in the build folder.
function(millrace_program target name main)
  add_executable(${target} ${main})
  millrace_defaults(${target})
  target_link_libraries(${target} PRIVATE millrace_cli ${ARGN})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  add_dependencies(millrace_programs ${target})
endfunction()

millrace_program(millrace_main millrace main.cpp millrace)
