millrace_library(millrace_support
  SOURCES file.cpp json.cpp outputs.cpp printable.cpp table.cpp text.cpp values.cpp
  LINKS ${MILLRACE_FMT} nlohmann_json::nlohmann_json)
