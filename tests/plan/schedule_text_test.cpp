#include "plan/schedule/text.hpp"

#include <random>

#include <millrace/error.hpp>

#include "plan/schedule/built_in.hpp"
#include "support/support.hpp"

namespace millrace::planning {
namespace {

Schedule parsed(const std::string& text) {
  return parse_schedule(text, "s.csv");
}

std::string utf16(const std::string& text, bool big_endian) {
  std::string bytes;
  for (const char character : text) {
    bytes += big_endian ? std::string{'\0', character} : std::string{character, '\0'};
  }
  return bytes;
}

TEST(ScheduleText, CellsBecomeActions) {
  using enum ActionKind;
  const Schedule expected{
      .stages = 2,
      .micro_batches = 1,
      .devices = {{{1, forward, 0}, {1, input_gradient, 0}, {1, weight_gradient, 0}},
                  {{0, forward, 0}, {0, backward, 0}}}};
  EXPECT_EQ(parsed(",1F0,1I0,,1W0\n0F0,0B0"), expected);
  EXPECT_EQ(parsed("1UNSHARD,1RECV_F0,1F0,1I0,1SEND_B0,1W0,1REDUCE_GRAD,1RESHARD\n"
                   "0F0,0SEND_F0,0RECV_B0,0B0\n"),
            expected);
  EXPECT_EQ(format_schedule(expected), "1F0,1I0,1W0\n0F0,0B0\n");
}

TEST(ScheduleText, WhatIsWrittenReadsBack) {
  for (const std::string& name : schedule_names()) {
    const Schedule schedule = make_schedule(name, 6, 13);
    EXPECT_EQ(parsed(format_schedule(schedule)), schedule) << name;
  }
  EXPECT_ERROR(format_schedule({}), InvalidArgument, "0 devices");
}

TEST(ScheduleText, FilesFromSpreadsheetsAndEditorsReadLikeCleanOnes) {
  const std::string clean = "0F0,0F1,0B0,0B1\n1F0,(1F1;1B0)OVERLAP_F_B,1B1\n";
  const std::vector<std::string> forms{
      clean,
      "\xEF\xBB\xBF" + clean,
      "0F0;0F1;0B0;0B1\r\n1F0;\"(1F1;1B0)OVERLAP_F_B\";1B1;\r\n;;;\r\n\r\n",
      "0F0,0F1,0B0,0B1;\n1F0,(1F1;1B0)OVERLAP_F_B,1B1\n;\n",
      "sep=;\n0F0;0F1;0B0;0B1\n1F0;(1F1;1B0)OVERLAP_F_B;1B1",
      "0F0\t0F1\t0B0\t0B1\r1F0\t(1F1;1B0)OVERLAP_F_B\t1B1\r",
      "\"0F0\", \"0F1\" ,\"0B0\n\",\"\",\"0B1\"\r\r\n1F0,(1F1;1B0)OVERLAP_F_B,1B1\r\r\n",
      "\n 0f0 ,\t0 f 1,0b0\xC2\xA0,0b01\n1f0, ( 1f1 ; 1b0 ) overlap_f_b ,1b1 \n  \n",
  };
  for (const std::string& form : forms) {
    EXPECT_EQ(format_schedule(parsed(form)), "0F0,0F1,0B0,0B1\n1F0,1F1,1B0,1B1\n") << form;
  }
}

TEST(ScheduleText, AnotherEncodingIsRefusedWithTheRemedy) {
  const std::string clean = "\"0F0\",0B0\r\n";
  for (const std::string& form :
       {"\xFF\xFE" + utf16(clean, false), "\xFE\xFF" + utf16(clean, true), utf16(clean, false),
        utf16(clean, true), std::string("0F0\xA0,0B0")}) {
    EXPECT_ERROR(parsed(form), DataError, "'s.csv', row 1", "UTF-16", "save it as CSV UTF-8");
  }
}

TEST(ScheduleText, AFaultIsNamedWithItsRowCellAndCause) {
  struct Case {
    const char* text;
    const char* place;
    const char* cause;
  };
  const std::vector<Case> cases{
      {"step 0,step 1\n0F0,0B0", "row 1, cell 1 ('step 0')", "no header"},
      {"0F0,,0X0", "row 1, cell 3 ('0X0')", "F, B, I or W"},
      {"0F0,0B", "cell 2 ('0B')", "micro-batch is missing"},
      {"0F0,-1B0", "cell 2 ('-1B0')", "not an action"},
      {"0F0 0B0", "cell 1 ('0F0 0B0')", "commas"},
      {"0F0,0B0\x1B", "cell 2 ('0B0\\x1B')", "more after"},
      {"0F0,(0F1;0B0),0B1", "cell 2 ('(0F1;0B0)')", "OVERLAP_F_B"},
      {"0F0,\"0B0\n", "row 1, cell 2 ('0B0')", "quote"},
      {"0F0,0BW0", "cell 2 ('0BW0')", "old spelling"},
      {"0F0,0B0,0W0", "cell 3 ('0W0')", "old spelling"},
      {"0F0,0B0\r\n\r\n1F0,0F1", "row 3, cell 2 ('0F1')", "already on device 0"},
      {"0F0,(0F0;0B0)OVERLAP_F_B", "cell 2 ('(0F0;0B0)OVERLAP_F_B')", "0F0 appears twice"},
      {"0F0,0B0,0B0", "cell 3", "0B0 appears twice"},
      {"0F0,0I0,0W0,0I0", "cell 4", "0I0 appears twice"},
      {"0F0,0I0,0W0,0W0", "cell 4", "0W0 appears twice"},
      {"0F0,0I0,0B0", "cell 3", "both compute the input gradient"},
      {"0F0,0B0,0I0", "cell 3", "both compute the input gradient"},
      {"0B0,0F0", "cell 1", "needs 0F0 before it"},
      {"0F0,0W0,0I0", "cell 2", "needs 0I0 before it"},
      {"0F0,0I0", "cell 2", "add 0W0"},
      {"0F0,0F1,0B0", "cell 2", "no backward pass"},
      {"1F0,1B0", "cell 1", "no device runs stage 0"},
      {"0F0,0B0\n1F0,1B0,1F1,1B1", "row 2, cell 4", "0F1 is missing"},
      {"0F0,0B0\n1RECV_F0", "row 2, cell 1", "has no F, B, I or W"},
      {"0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1", "row 1, cell 2 ('0B0')", "deadlocks: 0B0 needs 1B0"},
      {"1F0,0F0,1B0,0B0", "cell 1", "1F0 needs 0F0, which device 0 runs after 1F0"},
      {"0F99999999999999999999999", "cell 1", "below 65536"},
      {"4294967296F0", "cell 1", "below 256"},
      {"0F60000\n200F0", "row 2, cell 1", "limit of 65536"},
      {" ,\n", "'s.csv'", "no actions"},
      {"PK\x03\x04", "'s.csv'", "save it as CSV"},
  };
  for (const Case& wrong : cases) {
    EXPECT_ERROR(parsed(wrong.text), DataError, "'s.csv'", wrong.place, wrong.cause);
  }
  std::string column;
  for (int row = 0; row < 100; ++row) {
    column += "0F" + std::to_string(row) + "\n";
  }
  EXPECT_ERROR(parsed(column), DataError, "row 65", "64 devices");
}

TEST(ScheduleText, ADamagedFileIsRefusedOrStillValid) {
  const std::string clean = format_schedule(make_schedule("zb-v", 2, 3));
  const std::string alphabet = std::string("0123FBIW,;\n\"() \xFF") + '\0';
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text = clean;
    text.replace(random() % text.size(), trial % 3, 1 + trial % 2,
                 alphabet[random() % alphabet.size()]);
    try {
      EXPECT_EQ(issue_order(parsed(text)).size(), 4 * 3 * 3) << text;
    } catch (const DataError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1500);
}

}  // namespace
}  // namespace millrace::planning
