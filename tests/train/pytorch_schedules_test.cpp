// PyTorch's own schedule files, which are not part of this repository: see docs/guide/schedules.md.

#include <cstdlib>

#include <millrace/error.hpp>

#include "train/schedules.hpp"

namespace millrace::test {
namespace {

class PyTorchSchedules : public testing::Test {
 protected:
  void SetUp() override {
    if (folder_ == nullptr) {
      GTEST_SKIP() << "MILLRACE_PYTORCH_SCHEDULES does not name a folder with PyTorch's files";
    }
  }

  [[nodiscard]] Schedule read(const std::string& name) const {
    return read_schedule(std::filesystem::path(folder_) / name);
  }

  void expect_trains(const std::string& name, const std::vector<int>& placement, int count) const {
    PlanOptions options{.schedule = name, .custom_schedule = read(name)};
    EXPECT_EQ(read(name).placement(), placement);
    EXPECT_EQ(read(name).micro_batches, count);
    expect_unpipelined_bits(small_resnet(), options);
    options.replicas = 2;
    expect_unpipelined_bits(chain(8), options);
  }

 private:
  const char* folder_ = std::getenv("MILLRACE_PYTORCH_SCHEDULES");
};

TEST_F(PyTorchSchedules, TrainToTheBitsOfOneDevice) {
  expect_trains("zb1p_2rank_2stagep_compute.csv", {0, 1, 0, 1}, 8);
  expect_trains("zb1p_2rank_2stagep_comms.csv", {0, 1, 0, 1}, 8);
  expect_trains("dualpipev_4rank_10mb.csv", {0, 1, 2, 3, 3, 2, 1, 0}, 10);
}

TEST_F(PyTorchSchedules, TheOldSpellingIsRefused) {
  EXPECT_ERROR(read("old_spelling.csv"), DataError, "row 1, cell 12 ('2BW0')", "old spelling");
}

}  // namespace
}  // namespace millrace::test
