#include <algorithm>

#include <millrace/error.hpp>

#include "plan/verify/verify.hpp"
#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::planning {
namespace {

Program pipelined_replicas() {
  return plan(test::small_resnet(), {.split_before = {"block.second", "fc"},
                                     .replicas = 2,
                                     .batch = 16,
                                     .micro_batches = 4,
                                     .bucket_bytes = 1024})
      .program();
}

std::vector<Command>& training_commands(Program& program) {
  return program.segment(SegmentKind::forward_backward).commands;
}

template <typename Matches>
std::vector<Command>::iterator first_command(Program& program, Matches matches) {
  return std::find_if(training_commands(program).begin(), training_commands(program).end(),
                      matches);
}

TEST(Verifier, RejectsTheRemovalOfAnyWaitWithinASegment) {
  for (const char* schedule : {"sequential", "gpipe", "1f1b"}) {
    const Model model = test::random_dag(3);
    Program program = plan(model, {.split_before = test::random_cuts(model, 2, 1),
                                   .replicas = 2,
                                   .batch = 12,
                                   .micro_batches = 3,
                                   .schedule = schedule})
                          .program();
    int removed = 0;
    for (Segment& segment : program.segments) {
      for (auto at = segment.commands.begin(); at != segment.commands.end(); ++at) {
        if (at->kind == CommandKind::wait && !at->earlier_run) {
          const Command wait = *at;
          at = segment.commands.erase(at);
          EXPECT_ERROR(verify_order(program), Error, "races with");
          at = segment.commands.insert(at, wait);
          ++removed;
        }
      }
    }
    EXPECT_GT(removed, 50);
  }
}

TEST(Verifier, RejectsASegmentThatDoesNotWaitForEarlierRuns) {
  for (int segment = 0; segment < kSegments; ++segment) {
    Program program = pipelined_replicas();
    std::erase_if(program.segments[segment].commands,
                  [](const Command& command) { return command.earlier_run; });
    EXPECT_ERROR(verify(program), Error, "races with",
                 segment_name(static_cast<SegmentKind>(segment)));
  }
}

TEST(Verifier, RejectsAWaitBeforeItsRecord) {
  Program program = pipelined_replicas();
  const auto wait = first_command(
      program, [](const Command& c) { return c.kind == CommandKind::wait && !c.earlier_run; });
  std::rotate(training_commands(program).begin(), wait, wait + 1);
  EXPECT_ERROR(verify(program), Error, "deadlock");
}

TEST(Verifier, RejectsRanksThatOrderCollectivesDifferently) {
  Program program = pipelined_replicas();
  std::vector<Command*> parts;
  for (Command& command : training_commands(program)) {
    if (command.kind == CommandKind::collective && command.device() == 3) {
      parts.push_back(&command);
    }
  }
  ASSERT_GT(parts.size(), 1);
  std::swap(*parts[0], *parts[1]);
  EXPECT_ERROR(verify(program), Error, "rank 1");
}

TEST(Verifier, RejectsACopyIntoAnotherMicroBatchsSlot) {
  Program program = pipelined_replicas();
  Range& to = first_command(program, [](const Command& c) {
                return c.payload == Payload::field && c.stage == 0;
              })->writes[0];
  to.begin += program.training[0].slot_bytes;
  to.end += program.training[0].slot_bytes;
  EXPECT_ERROR(verify(program), Error, "0F0");
}

TEST(Verifier, RejectsLiveBuffersThatShareSpace) {
  Program program = pipelined_replicas();
  StageCode& code = program.training[0];
  const Instruction& conv = code.instructions(Phase::forward)[1];
  code.buffers[conv.output].offset = code.buffers[conv.inputs[0]].offset;
  EXPECT_ERROR(verify(program), Error, "stem.conv", "overwritten");
}

TEST(Verifier, RejectsAWriteOverWhatAWeightGradientOnTheBranchStillReads) {
  Program program = plan(test::small_resnet(), {.batch = 8}).program();
  StageCode& code = program.training[0];
  const std::vector<Instruction>& backward = code.instructions(Phase::backward);
  const auto branch = std::ranges::find_if(backward, &Instruction::branches);
  code.buffers[std::next(branch)->input_gradients[0]].offset =
      code.buffers[branch->terms[0]].offset;
  EXPECT_ERROR(verify_code(program), Error, "block.second.conv", "overwritten");
}

TEST(Verifier, RejectsRangesThatAreUndeclaredOrOutsideTheArena) {
  const auto computes = [](const Command& c) { return c.kind == CommandKind::compute; };
  Program undeclared = pipelined_replicas();
  first_command(undeclared, computes)->reads.clear();
  EXPECT_ERROR(verify(undeclared), Error, "outside the ranges");
  Program outside = pipelined_replicas();
  first_command(outside, computes)->writes[0].end = std::int64_t{1} << 40;
  EXPECT_ERROR(verify(outside), Error, "outside the arena");
}

TEST(Verifier, RejectsANormThatGoesOnWithoutTheOtherReplicasStatistics) {
  const Program sharing = plan(test::small_resnet(), {.replicas = 2, .batch = 8}).program();
  const auto gathers = [](const Command& command) {
    return command.payload == Payload::piece_sums;
  };
  Program program = sharing;
  const auto first = first_command(program, gathers);
  training_commands(program).erase(first, first + 2);
  EXPECT_ERROR(verify_code(program), Error, "without the other replicas' statistics");

  program = sharing;
  for (Command& part : std::span(first_command(program, gathers), 2)) {
    part.writes[0].end -= 16;
  }
  EXPECT_ERROR(verify(program), Error, "without the other replicas' statistics");
}

}  // namespace
}  // namespace millrace::planning
