#include <algorithm>
#include <random>
#include <sstream>

#include "report/studies.hpp"
#include "support/table.hpp"

namespace millrace::test {
namespace {

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    lines.push_back(line);
  }
  return lines;
}

std::string without_colors(std::string text) {
  for (std::size_t at = text.find('\033'); at != std::string::npos; at = text.find('\033')) {
    text.erase(at, text.find('m', at) + 1 - at);
  }
  return text;
}

TEST(TableText, NamesAreFlushLeftAndNumbersFlushRight) {
  const std::vector<std::vector<std::string>> rows{
      {"größe", "1", "x"}, {"a", "234", ""}, {}, {"b\n"}};
  EXPECT_EQ(support::table_text(rows), "größe  1    x\na      234\n\nb\uFFFD\n");
  EXPECT_EQ(support::table_text(rows, 1), "größe    1  x\na      234\n\nb\uFFFD\n");
  EXPECT_EQ(support::table_text({}), "");
}

TEST(TimelineText, DrawsTheTextbook1f1b) {
  const Timeline step = predict({{1, 1, 1, 0}}, {.stages = 2, .micro_batches = 3}).timeline;
  // The step takes 12, so each unit gets three of the 36 characters.
  const std::vector<std::string> lines = lines_of(timeline_text(step, {.columns = 53}));
  EXPECT_EQ(lines.at(0), "device 0  |F0-F1-......B0====F2-B1====...B2====|  75%");
  EXPECT_EQ(lines.at(1), "device 1  |...F0-B0====F1-B1====F2-B2====......|  75%");
  EXPECT_THAT(lines.at(2), HasSubstr("12 s"));
  EXPECT_THAT(lines.at(3), HasSubstr("F- forward   B= backward   .. idle"));
}

TEST(TimelineText, NamesTheStageWhereADeviceHasSeveral) {
  const Timeline step =
      predict({{2, 2, 2, 0}}, {.stages = 2, .micro_batches = 2, .schedule = "zb-v"}).timeline;
  EXPECT_THAT(lines_of(timeline_text(step)).at(0), HasSubstr("3F1"));
}

TEST(TimelineText, FitsAnyWidthAndReadsTheSameWithoutColor) {
  std::mt19937 random(3);
  const std::vector<std::string> schedules = schedule_names();
  for (int trial = 0; trial < 30; ++trial) {
    const int stages = 1 + static_cast<int>(random() % 5);
    const Timeline step = predict({{1, 1.3, 0.7, 0.4}},
                                  {.stages = stages,
                                   .micro_batches = stages * (1 + static_cast<int>(random() % 20)),
                                   .schedule = schedules[trial % schedules.size()]})
                              .timeline;
    const int columns = 40 + static_cast<int>(random() % 160);
    const std::string plain = timeline_text(step, {.columns = columns});
    for (const std::string& line : lines_of(plain)) {
      EXPECT_LE(std::ssize(line), columns) << line;
    }
    const std::string colored = timeline_text(step, {.columns = columns, .color = true});
    EXPECT_NE(colored, plain);
    EXPECT_EQ(without_colors(colored), plain);
  }
}

TEST(TimelineText, KeepsTheIdleShareWhenPassesAreThinnerThanACharacter) {
  // The first device works for a third of the time, in 600 short passes.
  const Timeline step =
      predict({{1, 1, 1, 0}, {3, 3, 3, 0}}, {.stages = 2, .micro_batches = 300}).timeline;
  const std::string line = lines_of(timeline_text(step, {.columns = 217})).at(0);
  EXPECT_NEAR(std::count(line.begin(), line.end(), '.'), 200 * 2 / 3.0, 10);
}

TEST(TimelineText, SurvivesAStepThatTakesNoTime) {
  const Study study = study_of_costs({{0, 0, 0, 0}}, {.stages = 2});
  EXPECT_THAT(timeline_text(*study.predicted), HasSubstr("no time"));
  EXPECT_THAT(breakdown_text(*study.predicted), Not(HasSubstr("nan")));
}

TEST(BreakdownText, GivesSharesOfTheStep) {
  const Timeline step{
      .step_seconds = 8,
      .devices = {{.forward = 2, .backward = 4, .waiting_for_data = 1.5, .bubble = 0.5}}};
  EXPECT_EQ(breakdown_text(step),
            "device  forward  backward  optimizer  transfer  all-reduce   data  host  bubble\n"
            "0         25.0%     50.0%          -         -           -  18.8%     -    6.2%\n");
}

TEST(LedgerText, SumsOverMicroBatchesAndPutsTheExposedFirst) {
  Timeline step{.step_seconds = 1};
  for (int micro_batch = 0; micro_batch < 3; ++micro_batch) {
    step.spans.push_back({.name = "images",
                          .activity = Activity::upload,
                          .end = 0.001,
                          .bytes = 1 << 20,
                          .from = kHostDevice});
    step.spans.push_back({.name = "relu\033[2J",
                          .activity = Activity::transfer,
                          .end = 0.002,
                          .bytes = 1024,
                          .to = 1,
                          .exposed = micro_batch == 0 ? 0.002 : 0});
  }
  const std::vector<std::string> lines = lines_of(ledger_text(step));
  ASSERT_EQ(lines.size(), 3);
  EXPECT_EQ(lines[1], "relu\uFFFD[2J  device 0  device 1      3  3.0 KiB  6 ms  2 ms in 1 of 3");
  EXPECT_EQ(lines[2], "images    host      device 0      3  3.0 MiB  3 ms          hidden");
}

TEST(SweepText, ComparesWithBothBaselinesAndSaysWhatDidNotRun) {
  const std::vector<std::string> lines = lines_of(sweep_text(small_sweep()));
  EXPECT_THAT(lines.at(4),
              ::testing::MatchesRegex(
                  R"(1f1b, 2 stages \(best\) +3 +- +2 s +- +2.2 s +\+10.0% +1.50x +2.00x)"));
  EXPECT_EQ(lines.back(), "1f1b, 2 stages, size 1, did not run: too few rows");
}

}  // namespace
}  // namespace millrace::test
