#include "support/text.hpp"

#include "support/support.hpp"

namespace millrace::support {
namespace {

TEST(Text, BytesTakeTheLargestUnitThatFits) {
  EXPECT_EQ(format_bytes(0), "0 B");
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1024), "1.0 KiB");
  EXPECT_EQ(format_bytes(std::int64_t{3} << 29), "1.5 GiB");
  EXPECT_EQ(format_bytes(std::int64_t{1} << 62), "4096.0 PiB");
}

TEST(Text, LongListsAreCutShort) {
  EXPECT_EQ(join({}), "");
  EXPECT_EQ(join({"a", "b"}, 2), "a, b");
  EXPECT_EQ(join({"a", "b", "c", "d"}, 2), "a, b and 2 more");
}

TEST(Text, FailThrowsTheTypeThatWasAskedFor) {
  EXPECT_ERROR(fail("{} rows", 3), InvalidArgument, "3 rows");
  EXPECT_ERROR(fail<DataError>("no {}", "file"), DataError, "no file");
}

}  // namespace
}  // namespace millrace::support
