#pragma once

// The project's own parsers, each as a function of any bytes.

#include <map>
#include <string>

namespace millrace::test {

/// Throws DataError to refuse the input. Any other exception is a fault.
using FuzzedParser = void (*)(const std::string& input);

/// By the names of their folders in corpus/.
const std::map<std::string, FuzzedParser>& fuzzed_parsers();

}  // namespace millrace::test
