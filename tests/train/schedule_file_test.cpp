#include <fstream>

#include <millrace/error.hpp>

#include "plan/schedule/built_in.hpp"
#include "train/training.hpp"

namespace millrace::test {
namespace {

TEST(ScheduleFile, ReadsBackAndSurvivesARefusedWrite) {
  const TemporaryFolder folder;
  const std::string path = folder.file("schedule.csv");
  const Schedule schedule = planning::make_schedule("zb-v", 4, 9);
  write_schedule(path, schedule);
  EXPECT_ERROR(write_schedule(path, {}), InvalidArgument, "cannot run");
  EXPECT_EQ(read_schedule(path), schedule);
}

TEST(ScheduleFile, WrongPathsAreRefused) {
  const TemporaryFolder folder;
  EXPECT_ERROR(read_schedule(folder.file("none.csv")), DataError, "none.csv");
  EXPECT_ERROR(read_schedule(folder.path()), DataError, "not a regular file");
  EXPECT_ERROR(write_schedule(folder.file("a/b.csv"), planning::make_schedule("gpipe", 1, 1)),
               DataError, "b.csv");
  std::ofstream(folder.file("large")) << "0F0";
  std::filesystem::resize_file(folder.file("large"), 1 << 30);
  EXPECT_ERROR(read_schedule(folder.file("large")), DataError, "1.0 GiB", "at most");
}

}  // namespace
}  // namespace millrace::test
