millrace_test(parity_test SOURCES small_network_test.cpp LINKS millrace millrace_test_support)
target_compile_definitions(parity_test PRIVATE MILLRACE_DEVICE_KIND="cpu")

add_library(parity_driver_main OBJECT gradient_driver.cpp)
millrace_test_defaults(parity_driver_main)

function(parity_driver target)
  add_executable(${target})
  target_link_libraries(${target} PRIVATE parity_driver_main ${ARGN})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

# A run of resnet_parity.py. It is skipped unless MILLRACE_TORCH_PYTHON names a Python with PyTorch.
function(pytorch_test name program driver)
  add_test(NAME ${name}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with_torch.sh ${CMAKE_CURRENT_SOURCE_DIR}/resnet_parity.py
      ${ARGN} --program ${PROJECT_BINARY_DIR}/bin/${program} --driver $<TARGET_FILE:${driver}>)
  set_tests_properties(${name} PROPERTIES LABELS full SKIP_RETURN_CODE 77 TIMEOUT 1200)
endfunction()

parity_driver(parity_driver millrace)
pytorch_test(parity_resnets millrace parity_driver first-step --models resnet18 resnet50)
set(layouts layouts --models resnet18
  --mpirun "${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca oob_tcp_if_include lo")
if(MILLRACE_HAS_MPI)
  pytorch_test(parity_layouts millrace parity_driver ${layouts})
endif()
pytorch_test(parity_strict_loading millrace parity_driver strict-loading)

function(onnx_parity_test name driver)
  if(MILLRACE_HAS_ONNX)
    add_test(NAME ${name}
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with_torch.sh ${CMAKE_CURRENT_SOURCE_DIR}/onnx_parity.py
        ${ARGN} --program ${PROJECT_BINARY_DIR}/bin/millrace --driver $<TARGET_FILE:${driver}>)
    set_tests_properties(${name} PROPERTIES LABELS full SKIP_RETURN_CODE 77 TIMEOUT 1800)
  endif()
endfunction()
onnx_parity_test(parity_onnx parity_driver)

add_test(NAME parity_transforms COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with_torch.sh
  ${CMAKE_CURRENT_SOURCE_DIR}/transforms.py --program ${PROJECT_BINARY_DIR}/bin/millrace)
set_tests_properties(parity_transforms PROPERTIES LABELS full SKIP_RETURN_CODE 77)

add_library(dlpack_bridge MODULE dlpack_bridge.cpp)
millrace_test_defaults(dlpack_bridge)
target_link_libraries(dlpack_bridge PRIVATE millrace)
add_test(NAME parity_dlpack COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with_torch.sh
  ${CMAKE_CURRENT_SOURCE_DIR}/dlpack_parity.py $<TARGET_FILE:dlpack_bridge>)
set_tests_properties(parity_dlpack PROPERTIES LABELS full SKIP_RETURN_CODE 77)

foreach(test pretrained:hub pretrained:formats fine_tuning:recipe fine_tuning:guide)
  string(REPLACE ":" "_" name ${test})
  string(REPLACE ":" ".py;" script_and_check ${test})
  add_test(NAME ${name}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with_torch.sh ${CMAKE_CURRENT_SOURCE_DIR}/${script_and_check}
      --program ${PROJECT_BINARY_DIR}/bin/millrace)
  set_tests_properties(${name} PROPERTIES LABELS full SKIP_RETURN_CODE 77 TIMEOUT 1200)
endforeach()

if(TARGET millrace_simgpu)
  millrace_test(parity_simgpu_test SOURCES small_network_test.cpp
    LINKS millrace_host millrace_simgpu millrace_test_support)
  target_compile_definitions(parity_simgpu_test PRIVATE MILLRACE_DEVICE_KIND="cuda")

  parity_driver(parity_driver_simgpu millrace_host millrace_simgpu)
  onnx_parity_test(parity_onnx_simgpu parity_driver_simgpu --devices cuda:0,cuda:1
    --exporters old --models medley unet mobilenet_v3_small)
  pytorch_test(parity_resnets_simgpu millrace-simgpu parity_driver_simgpu first-step
    --models resnet18 resnet50 --devices cuda:0,cuda:1,cuda:2,cuda:3 --replicas 2 --micro-batches 2)
  if(MILLRACE_HAS_MPI)
    pytorch_test(parity_layouts_simgpu millrace-simgpu parity_driver_simgpu ${layouts} --devices cuda:0)
  endif()
endif()
