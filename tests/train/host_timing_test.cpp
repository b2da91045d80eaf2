// For the CPU device alone: the simulated GPU's clock does not run while the host sleeps.

#include <fstream>
#include <thread>

#include <millrace/profile.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

TEST_F(Training, ASlowLoaderIsChargedToDataOnEveryStage) {
  const Model model = chain(2);
  Trainer trainer = make_trainer(model, {{.stages = 2, .batch = 2}, Sgd{}, {.traced_steps = 1}});
  for (int step = 0; step < 2; ++step) {
    trainer.synchronize();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    trainer.step(views_of(random_batch(model, 2, step)));
  }
  const std::vector<Timeline> steps = trainer.timelines();
  for (const Breakdown& device : steps.at(0).devices) {
    EXPECT_GE(device.waiting_for_data, 0.05);  // A sleep never ends early.
  }
}

TEST(ProfileFile, ADamagedOrNewerOneIsRefusedWithTheCause) {
  const TemporaryFolder folder;
  const auto load = [&](const std::string& text) {
    std::ofstream(folder.file("profile")) << text;
    return Profile::load(folder.file("profile"));
  };
  EXPECT_ERROR(load(R"({"format": "millrace-profile", "vers)"), DataError, "profile", "again");
  EXPECT_ERROR(load("[1, 2]"), DataError, "format");
  EXPECT_ERROR(load(std::string(100'000, '[')), DataError, "nests");
  EXPECT_ERROR(load(R"({"format": "millrace-profile", "version": 2})"), DataError, "version 2");
  EXPECT_ERROR(load(R"({"format": "millrace-profile", "version": 1})"), DataError, "source");
}

}  // namespace
}  // namespace millrace::test
