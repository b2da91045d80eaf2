millrace_library(millrace_support SOURCES file.cpp json.cpp printable.cpp table.cpp text.cpp
  LINKS ${MILLRACE_FMT} nlohmann_json::nlohmann_json)
