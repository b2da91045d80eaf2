#include "support/file.hpp"

#include <gmock/gmock.h>

#include <millrace/error.hpp>

#include "data/scratch.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

TEST(Files, AWriteRemovesWhatKilledProcessesLeftAndNothingInUse) {
  const ScratchFolder folder;
  support::Replacement live(folder / "slow");
  const auto claim = support::claim(folder / "slow");
  for (const char* name : {".millrace-123-0.partial", ".millrace-abc.lock", ".millrace-notes"}) {
    write_file(folder / name, "left");
  }
  support::replace_file(folder / "quick", "contents");
  EXPECT_EQ(folder.entries(), 4);
  EXPECT_EQ(read_file(folder / ".millrace-notes"), "left");
  live.commit();
  EXPECT_TRUE(std::filesystem::exists(folder / "slow"));
}

TEST(Files, AClaimHoldsUnderAnyNameUntilItIsDropped) {
  const ScratchFolder folder;
  write_file(folder / "file", "");
  std::filesystem::create_symlink("file", folder / "link");
  auto first = support::claim(folder / "file");
  EXPECT_ERROR(support::claim(folder / "link"), DataError, "another run is writing");
  EXPECT_GE(support::claim(folder / "other")->descriptor(), 0);
  first.reset();
  EXPECT_GE(support::claim(folder / "link")->descriptor(), 0);
  EXPECT_EQ(folder.entries(), 2);
}

}  // namespace
}  // namespace millrace::test
