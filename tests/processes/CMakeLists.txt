set(helpers millrace_test_networks)

if(MILLRACE_HAS_CUDA)
  millrace_test_objects(nccl_pair SOURCES nccl_pair_test.cpp LINKS millrace_host ${helpers})
  millrace_test(nccl_pair_gpu LINKS nccl_pair millrace)
  millrace_test(nccl_pair_simgpu LINKS nccl_pair millrace_simgpu)
  set_tests_properties(nccl_pair_simgpu PROPERTIES FAIL_REGULAR_EXPRESSION "SKIPPED")
  set_tests_properties(nccl_pair_simgpu PROPERTIES ENVIRONMENT SIMGPU_DEVICES=1)
  # NCCL does not support two ranks on one GPU, so only `./run gpu-check` attempts it.
  set_tests_properties(nccl_pair_gpu PROPERTIES DISABLED ON)
endif()

execute_process(COMMAND ${MPIEXEC_EXECUTABLE} --version OUTPUT_VARIABLE launcher ERROR_QUIET)
if(NOT MILLRACE_HAS_MPI OR NOT launcher MATCHES "Open ?(MPI|RTE)")
  message(STATUS "Skipping the tests of several processes: they need Open MPI and its mpirun")
  return()
endif()
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET REQUIRED COMPONENTS CXX)
set(mpirun ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe --bind-to none
  --mca btl self,vader --mca oob_tcp_if_include lo)

millrace_test_objects(ranks_suite SOURCES pipeline_test.cpp ranks_main.cpp ranks_test.cpp
  LINKS millrace_host MPI::MPI_CXX ${helpers})

# ranks_test(name kind LINKS...): every rank runs the suite, on that kind of device.
function(ranks_test name kind)
  add_executable(${name})
  millrace_test_defaults(${name})
  target_link_libraries(${name} PRIVATE ranks_suite ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${mpirun} -n 2 $<TARGET_FILE:${name}> --gtest_brief=1 ${kind})
  add_test(NAME ${name}_of_four
    COMMAND ${mpirun} -n 4 $<TARGET_FILE:${name}> --gtest_brief=1 --gtest_filter=Spanning.* ${kind})
  set_tests_properties(${name} ${name}_of_four PROPERTIES TIMEOUT 300)
endfunction()

ranks_test(ranks_suite_cpu cpu millrace)
list(JOIN mpirun " " mpirun_words)
set(programs MILLRACE_PROGRAM="$<TARGET_FILE:millrace_main>" MILLRACE_MPIRUN="${mpirun_words}")
if(TARGET millrace_simgpu)
  ranks_test(ranks_suite_simgpu cuda millrace_simgpu)
  list(APPEND programs MILLRACE_SIMGPU_PROGRAM="$<TARGET_FILE:millrace_simgpu_main>")
endif()

millrace_test(mpirun_test SOURCES mpirun_test.cpp ../cli/process.cpp
  LINKS millrace_data PNG::PNG util)
target_compile_definitions(mpirun_test PRIVATE ${programs})
add_dependencies(mpirun_test millrace_programs)

add_test(NAME two_namespaces
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/two_namespaces.sh ${MPIEXEC_EXECUTABLE}
          $<TARGET_FILE:millrace_main>)
set_tests_properties(two_namespaces PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
