#include "support/json.hpp"

#include <gmock/gmock.h>

#include <millrace/error.hpp>

#include "data/checks.hpp"

namespace millrace::test {
namespace {

std::string why_not_read(const std::string& text) {
  return refusal([&] {
    support::read_json(text, [](const nlohmann::json& json) { json.at("steps").get<int>(); });
  });
}

TEST(Json, FaultsAreNamedInPlainWords) {
  EXPECT_EQ(why_not_read("{"), "it is not valid JSON");
  EXPECT_EQ(why_not_read("{}"), "key 'steps' not found");
  EXPECT_EQ(why_not_read(R"({"steps": "7"})"), "type must be number, but is string");
  EXPECT_EQ(why_not_read(std::string(1000000, '[')), "its JSON nests more than 8 deep");
  EXPECT_EQ(why_not_read(R"({"steps": 7, "note": "\"[[[[[[[[[["})"), "(nothing was thrown)");
}

}  // namespace
}  // namespace millrace::test
