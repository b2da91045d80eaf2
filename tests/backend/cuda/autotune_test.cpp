#include <fstream>
#include <random>
#include <sstream>

#include "backend/cuda/autotune_cache.hpp"
#include "backend/cuda/fastest.hpp"
#include "backend/cuda/simulated.hpp"

namespace millrace::cuda {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Autotune : public Simulated {
 protected:
  /// Opens a GPU afresh, prepares a pass, and counts the graphs that this launched.
  std::int64_t timed_runs(const core::ConvShape& shape = kSmallConv,
                          Precision precision = Precision::fp32,
                          std::int64_t workspace_bytes = 8 << 20) {
    const Gpus gpus = open_gpus({0});
    Bench bench(*gpus[0], {.precision = precision, .autotune = true, .autotune_cache = path},
                workspace_bytes);
    const std::int64_t before = simgpu::counters().graph_launches;
    bench.ops().prepare_conv(shape, core::PassKind::forward);
    return simgpu::counters().graph_launches - before;
  }

  [[nodiscard]] std::string contents() const {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
  }

  void write(const std::string& text) const { std::ofstream(path) << text; }

  test::TemporaryFolder folder;
  std::string path = folder.file("engines.json");
};

TEST_F(Autotune, TimesOnceAndThenReadsTheCache) {
  EXPECT_GT(timed_runs(), 4);
  EXPECT_THAT(contents(),
              testing::AllOf(HasSubstr("H100"), HasSubstr("cuDNN 9"), HasSubstr("eng")));
  EXPECT_EQ(timed_runs(), 0);
  EXPECT_THAT(warnings, testing::IsEmpty());
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Autotune, ANormsVariantsAreTimedByDefaultAndTheChoiceIsKeptAndUsed) {
  const core::NormShape shape{1100, 8};
  const auto launches = [&] {
    const Gpus gpus = open_gpus({0});
    Bench bench(*gpus[0], {.autotune_cache = path});
    const simgpu::Counters start = simgpu::counters();
    bench.ops().prepare_norm({shape});
    const simgpu::Counters prepared = simgpu::counters();
    const auto vector = [&] { return bench.zeros(8); };
    bench.ops().run(core::BatchNormForward{.shape = shape,
                                           .norm = {0, 1, bench.zeros(8800), vector(), vector(),
                                                    vector(), vector(), vector(), vector()},
                                           .y = bench.zeros(8800)});
    return std::pair((prepared - start).graph_launches > 0,
                     (simgpu::counters() - prepared).kernel_launches);
  };
  EXPECT_THAT(launches(), testing::Pair(true, 1));
  EXPECT_THAT(launches(), testing::Pair(false, 1));
  EXPECT_THAT(contents(), HasSubstr("\"one_launch\""));
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(Autotune, ANormWithoutRoomForItsTrialIsNotTimed) {
  simgpu::reset({.memory_bytes = std::int64_t{1} << 30});
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {.autotune_cache = path});
  bench.ops().prepare_norm({{1 << 20, 256}});
  EXPECT_EQ(simgpu::counters().graph_launches, 0);
  EXPECT_EQ(contents(), "");
}

TEST_F(Autotune, EveryFormOfNormPassesItsTrial) {
  simgpu::reset({.profile = "t4"});  // Its cache is small enough for spans.
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {.autotune_cache = path});
  const core::PoolShape pool{{1, 24, 24, 16}, {3, 3, 2, 2, 1, 1}};
  for (const bool backward : {false, true}) {
    bench.ops().prepare_norm({{576, 16}, backward, true, true});
    bench.ops().prepare_norm({{576, 16}, backward, true, true, true});
    bench.ops().prepare_norm({{576, 16}, backward, true, false, false, pool});
  }
  bench.ops().prepare_norm({{5200, 32}, true, true, true});
  EXPECT_EQ(std::ranges::count(contents(), ';'), 7);
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(Autotune, TheKeyHoldsShapePrecisionWorkspaceAndGpu) {
  timed_runs();
  EXPECT_GT(timed_runs({{3, 6, 6, 8}, 16, kSmallConv.window}), 0);
  EXPECT_GT(timed_runs(kSmallConv, Precision::tf32), 0);
  EXPECT_GT(timed_runs(kSmallConv, Precision::fp32, 9 << 20), 0);
  EXPECT_EQ(timed_runs(), 0);
  simgpu::reset({.profile = "a100"});
  EXPECT_GT(timed_runs(), 0);
}

TEST_F(Autotune, ATunedEngineComputesTheConvolution) {
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {.autotune = true});
  const core::ConvShape shape{{1, 3, 3, 8}, 2, {3, 3, 1, 1, 0, 0}};
  bench.ops().prepare_conv(shape, core::PassKind::forward);
  float* y = bench.zeros(2);
  bench.ops().run(core::Convolution{shape, core::PassKind::forward,
                                    bench.upload(std::vector(72, 2.0F)),
                                    bench.upload(std::vector(144, 0.25F)), y});
  EXPECT_THAT(bench.download(y, 2), ElementsAre(36, 36));
}

TEST_F(Autotune, ACachedEngineThatIsNoCandidateIsTimedAgain) {
  timed_runs();
  std::string text = contents();
  write(text.replace(text.find("\"eng"), 4, "\"gone"));
  EXPECT_GT(timed_runs(), 0);
  EXPECT_THAT(contents(), testing::Not(HasSubstr("gone")));
}

TEST_F(Autotune, ADamagedCacheIsOneWarningAndIsReplaced) {
  timed_runs();
  const std::string whole = contents();
  for (const std::string& damaged :
       {std::string(), whole.substr(0, 9), whole.substr(0, whole.size() / 2),
        std::string(R"({"autotune_cache_version": 1, "choices": {"key": 5}})"),
        std::string(R"({"autotune_cache_version": 2, "choices": []})")}) {
    write(damaged);
    warnings.clear();
    EXPECT_GT(timed_runs(), 0) << damaged;
    EXPECT_EQ(timed_runs(), 0) << damaged;
    EXPECT_THAT(warnings, ElementsAre(HasSubstr(path))) << damaged;
  }
}

TEST_F(Autotune, AnotherKindOfFileIsLeftAlone) {
  write("someone's notes");
  EXPECT_GT(timed_runs(), 0);
  EXPECT_EQ(contents(), "someone's notes");
  path = folder.path();
  EXPECT_GT(timed_runs(), 0);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("left alone"), HasSubstr("left alone")));
}

TEST_F(Autotune, ACacheThatCannotBeWrittenIsAWarning) {
  write("");
  path += "/below-a-file.json";
  EXPECT_GT(timed_runs(), 0);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("cannot be written")));
}

TEST_F(Autotune, TwoWritersKeepEachOthersChoices) {
  path = folder.file("new/folder/engines.json");
  AutotuneCache first(path, {});
  AutotuneCache second(path, {});
  first.store("a", "eng1");
  second.store("b", "eng2");
  first.store("c", "eng3");
  EXPECT_EQ(second.find("a"), "eng1");
  EXPECT_EQ(first.find("b"), "eng2");
  EXPECT_EQ(first.find("d"), std::nullopt);
}

TEST_F(Autotune, WithoutMemoryToTimeInItCachesNothing) {
  const Gpus gpus = open_gpus({0});
  Bench bench(*gpus[0], {.autotune = true, .autotune_cache = path});
  simgpu::fail_allocation(1);
  EXPECT_ERROR(bench.ops().prepare_conv(kSmallConv, core::PassKind::forward), OutOfMemory);
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST_F(Autotune, TimesOnlyGraphsAndOnlyOnRandomData) {
  timed_runs();
  int noisy_tensors = 0;
  int timed = 0;
  for (const simgpu::Operation& operation : simgpu::operations()) {
    noisy_tensors += operation.name.find("FillNoise") != std::string::npos ? 1 : 0;
    if (operation.kind == simgpu::Kind::convolution) {
      EXPECT_EQ(noisy_tensors, operation.in_graph ? 3 : 0);
      timed += operation.in_graph ? 1 : 0;
    }
  }
  EXPECT_GT(timed, 0);
}

TEST_F(Autotune, ACachedEngineThatHasGoneWrongIsReplaced) {
  timed_runs();
  const std::string before = contents();
  simgpu::spoil_engines(1);
  EXPECT_GT(timed_runs(), 0);
  EXPECT_NE(contents(), before);
}

TEST_F(Autotune, NoiseDoesNotChangeTheChoice) {
  // So small a convolution takes the launch's latency, whichever engine runs it.
  timed_runs();
  const std::string calm = contents();
  for (std::uint64_t seed = 1; seed <= 3; ++seed) {
    std::filesystem::remove(path);
    simgpu::reset({.seed = seed, .timing_noise = 0.5});
    timed_runs();
    EXPECT_EQ(contents(), calm);
  }
}

TEST(ChooseFastest, KeepsTheDefaultUnlessAnotherWinsByMoreThanTheNoise) {
  std::mt19937 random(1);
  int rounds = 0;
  const auto choose = [&](const std::vector<double>& means, double noise) {
    rounds = 0;
    return choose_fastest(means.size(), [&](const std::vector<std::size_t>& field) {
      std::vector<double> seconds;
      for (const std::size_t one : field) {
        seconds.insert(seconds.end(),
                       means[one] * (1 + noise * std::normal_distribution()(random)));
      }
      ++rounds;
      return seconds;
    });
  };
  for (int trial = 0; trial < 100; ++trial) {
    EXPECT_EQ(choose(std::vector(10, 1.0), 0.1), 0);
    EXPECT_EQ(rounds, 30);
    EXPECT_EQ(choose({1, 2, 0.8, 1.1}, 0.05), 2);
    EXPECT_EQ(choose({1, 0.99}, 0.001), 0);
    EXPECT_EQ(choose({1, 0.95}, 0.001), 1);
    EXPECT_EQ(rounds, 5);
  }
  EXPECT_EQ(choose({1}, 0), 0);
}

}  // namespace
}  // namespace millrace::cuda
