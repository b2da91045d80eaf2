millrace_library(millrace_report
  SOURCES device_text.cpp findings.cpp html_charts.cpp html_page.cpp html_timeline.cpp json.cpp
          plan_text.cpp scaling.cpp tables.cpp terminal.cpp trace.cpp words.cpp
  LINKS millrace_plan millrace_data)
# It mostly formats text, and this level compiles in half the time.
target_compile_options(millrace_report PRIVATE -O1)
# Optimising nlohmann/json would triple the time to compile this one.
set_source_files_properties(json.cpp PROPERTIES COMPILE_OPTIONS -O0)
