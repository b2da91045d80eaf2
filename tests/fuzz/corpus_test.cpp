#include <filesystem>

#include <gmock/gmock.h>

#include <millrace/error.hpp>

#include "data/scratch.hpp"
#include "fuzz/parsers.hpp"

namespace millrace::test {
namespace {

// Seeds that are refused would leave the fuzzer at the parser's door.
TEST(FuzzCorpus, InputsNamedBadAreRefusedAndTheOthersAreRead) {
  for (const auto& [name, parse] : fuzzed_parsers()) {
    int read = 0;
    for (const auto& entry :
         std::filesystem::directory_iterator(MILLRACE_TESTS_DIR "/fuzz/corpus/" + name)) {
      const std::string input = read_file(entry.path());
      if (entry.path().filename().string().starts_with("bad")) {
        EXPECT_THROW(parse(input), DataError) << entry;
      } else {
        EXPECT_NO_THROW(parse(input)) << entry;
        ++read;
      }
    }
    EXPECT_GT(read, 0) << name;
  }
}

}  // namespace
}  // namespace millrace::test
