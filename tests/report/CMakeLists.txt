millrace_test(report_test SOURCES files_test.cpp findings_test.cpp text_test.cpp
  LINKS millrace_report)

add_test(NAME report_in_a_browser
  COMMAND /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/browser_test.py $<TARGET_FILE:millrace_main>)
set_tests_properties(report_in_a_browser PROPERTIES LABELS full SKIP_RETURN_CODE 77)
