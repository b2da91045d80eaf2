millrace_test(scaling_test SOURCES account_test.cpp injected_test.cpp ../backend/faulty_device.cpp
  LINKS millrace millrace_test_networks)

if(TARGET millrace_simgpu)
  millrace_test(monitor_test SOURCES monitor_test.cpp
    LINKS millrace_host millrace_simgpu millrace_test_networks)
  add_dependencies(monitor_test simgpu_nvml)
  set_tests_properties(monitor_test PROPERTIES ENVIRONMENT_MODIFICATION
    LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/tests/nvml)
endif()
