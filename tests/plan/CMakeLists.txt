millrace_test(plan_test
  SOURCES batch_norm_floor_test.cpp plan_test.cpp predict_test.cpp schedule_test.cpp schedule_text_test.cpp
          search_test.cpp verify_test.cpp
  LINKS millrace_test_networks)
