// What the program writes never costs the user a file, and shows users' text as text.

#include <csignal>
#include <filesystem>

#include "cli/fixture.hpp"

namespace millrace::test {
namespace {

class Outputs : public Program {
 protected:
  [[nodiscard]] std::map<std::string, std::string> all_files() const {
    std::map<std::string, std::string> files;
    for (const auto& entry : std::filesystem::directory_iterator(folder.path())) {
      files[entry.path().filename()] = read_file(entry.path());
    }
    return files;
  }

  const Safetensors rows = write_rows("rows", 16);
  const std::string train = "train --model mlp --widths 4 --data rows --batch 4 ";
};

TEST_F(Outputs, NoneReplacesAnInputOrAFileOfAnotherKind) {
  const std::string all = "--checkpoint state --save w --trace trace --report page --log log";
  (void)json_of(train + all);
  (void)json_of(train + "--ensemble 2 --save member");
  write_file(folder / "notes", "Dear diary\n");
  std::filesystem::create_hard_link(folder / "w", folder / "alias");
  const auto before = all_files();
  expect_refusal("eval --weights w --data rows --save-outputs ./w", {"the file of --weights"});
  expect_refusal(train + "--weights w --save alias", {"the file of --weights"});
  expect_refusal(train + "--save rows", {"the file of --data"});
  expect_refusal(train + "--ensemble 2 --weights member --save member", {"'member.0'"});
  expect_refusal(train + "--ensemble 2 --save member --checkpoint member.1", {"'member.1'"});
  for (const std::string output :
       {"--save state", "--trace state", "--report state", "--log state", "--checkpoint w",
        "--report trace", "--save notes", "--log page"}) {
    expect_refusal(train + output, {"another kind of file"});
  }
  EXPECT_TRUE(all_files() == before);
  (void)json_of(train + all);
}

TEST_F(Outputs, EachReplacesItsOwnKind) {
  (void)json_of(train + "--save w");
  for (int round = 0; round < 2; ++round) {
    (void)json_of("eval --weights w --data rows --save-outputs logits");
    (void)json_of("plan --model mlp --stages 2 --save-profile profile --save-schedule schedule");
    (void)json_of("sweep --model mlp --micro-batch-sizes 16 --steps 1 --no-predict --csv table");
  }
  EXPECT_EQ(folder.entries(), 6);
}

TEST_F(Outputs, TwoLiveRunsCannotShareOneAndAKilledRunLeavesNothingBehind) {
  Process first(launch_of(train + "--steps 1000000000 --checkpoint state --save w"));
  ASSERT_TRUE(first.await("step 1/"));
  expect_refusal(train + "--checkpoint state", {"another run is writing 'state'"});
  first.send(SIGKILL);
  first.finish();
  EXPECT_GT(folder.entries(), 1);
  (void)json_of(train + "--checkpoint state");
  EXPECT_EQ(folder.entries(), 2);
}

TEST_F(Outputs, OneThatCannotFitIsRefusedBeforeTraining) {
  setup = "ulimit -f 8";
  expect_refusal("train --model mlp --data synthetic --save w", {"'w' will take", "does not fit"});
  expect_refusal("train --model mlp --data synthetic --checkpoint c", {"'c' will take"});
}

TEST_F(Outputs, UsersTextStaysText) {
  (void)json_of("plan --costs 1,1,1,0 --stages 2 --micro-batches 2 --save-schedule =1+1");
  (void)json_of(
      "sweep --model mlp --schedule =1+1 --micro-batch-sizes 16 --steps 1 --no-predict --csv "
      "table");
  EXPECT_THAT(read_file(folder / "table"), HasSubstr("pipelined,'=1+1,"));

  const std::string png = read_file(MILLRACE_TESTS_DIR "/cli/version1/photos/cat/0.png");
  write_file(folder / "photos/\x1b]0;title\a/0.png", png);
  write_file(folder / "photos/two\nlines/0.png", "");
  const Finished finished = run("train --model mlp --data photos --batch 2");
  EXPECT_THAT(finished.err, HasSubstr("classes: \uFFFD]0;title\uFFFD (1), two\uFFFDlines (1)"));
  EXPECT_THAT(finished.err, Not(HasSubstr("\x1b")));
  expect_refusal(train + "--colour red", {"not expected: --colour red"});
}

}  // namespace
}  // namespace millrace::test
