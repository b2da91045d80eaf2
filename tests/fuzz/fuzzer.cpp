// libFuzzer's entry. MILLRACE_FUZZ_PARSER names the parser.

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include <millrace/error.hpp>

#include "fuzz/parsers.hpp"

namespace {

millrace::test::FuzzedParser chosen_parser() {
  const char* const name = std::getenv("MILLRACE_FUZZ_PARSER");
  const auto& parsers = millrace::test::fuzzed_parsers();
  const auto found = parsers.find(name != nullptr ? name : "");
  if (found == parsers.end()) {
    std::fputs("set MILLRACE_FUZZ_PARSER to the name of a folder in tests/fuzz/corpus\n", stderr);
    std::_Exit(2);
  }
  return found->second;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const millrace::test::FuzzedParser parse = chosen_parser();
  try {
    parse({data, data + size});
  } catch (const millrace::DataError&) {
    return 0;  // A refusal is a right answer.
  }
  return 0;
}
