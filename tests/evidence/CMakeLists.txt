# Tests of the tests, and the slow kinds of evidence: see docs/internals/verification.md.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

function(python_test name script)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B ${script} ${ARGN}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
endfunction()

function(only_in_full)
  set_tests_properties(${ARGN} PROPERTIES LABELS full TIMEOUT 2400)
endfunction()

# The presets' trees use the tools and libraries that this one was told of.
set(settings)
foreach(name CMAKE_CXX_COMPILER CMAKE_CXX_COMPILER_LAUNCHER CMAKE_CUDA_COMPILER_LAUNCHER
    CMAKE_PREFIX_PATH CUDAToolkit_ROOT CUBLAS_ROOT CUDNN_ROOT NCCL_ROOT)
  if(${name})
    string(APPEND settings "set(${name} \"${${name}}\" CACHE STRING \"\")\n")
  endif()
endforeach()
file(CONFIGURE OUTPUT settings.cmake CONTENT "@settings@" @ONLY)

# preset_test(name preset TARGET...)
function(preset_test name)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with_preset.sh
    ${CMAKE_CURRENT_BINARY_DIR}/settings.cmake ${ARGN})
  only_in_full(${name})
  set_tests_properties(${name} PROPERTIES RUN_SERIAL ON)
endfunction()

python_test(faults_apply plant_faults.py)
python_test(gpu_check_test gpu_check_test.py)
preset_test(tsan_cpu tsan backend_suite_cpu runtime_suite_cpu data_test)

if(NOT MILLRACE_HAS_CUDA)
  return()
endif()

preset_test(asan_simgpu asan backend_suite_simgpu runtime_suite_simgpu)
preset_test(all_architectures all-architectures millrace_cuda_kernels)

set(gpu_check ${PROJECT_SOURCE_DIR}/scripts/gpu_check)
python_test(gpu_check_quick ${gpu_check}/gpu_check.py --programs ${PROJECT_BINARY_DIR} --simulated
  --only "^(devices|pipeline|kernels)$" --report ${CMAKE_CURRENT_BINARY_DIR}/quick-rehearsal.md)
add_test(NAME gpu_check_packed COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/rehearse_pack.sh
  ${PROJECT_BINARY_DIR})
only_in_full(gpu_check_packed)

if(CMAKE_GENERATOR STREQUAL "Ninja" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  python_test(planted_faults plant_faults.py --build ${PROJECT_BINARY_DIR})
  python_test(cuda_coverage cuda_coverage.py --build ${PROJECT_BINARY_DIR})
  only_in_full(planted_faults cuda_coverage)
else()
  message(STATUS "Planted faults and coverage are left out: they need Ninja and GCC")
endif()
