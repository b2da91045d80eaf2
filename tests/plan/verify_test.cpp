#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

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

/// Three processes in each of two replicas.
Program across_processes(int seed) {
  const Model model = test::random_dag(seed);
  const Schedule schedule = test::random_schedule(3, seed);
  return plan(model, {.split_before = test::random_cuts(model, schedule.stages - 1, seed),
                      .replicas = 2,
                      .batch = 6 * schedule.micro_batches,
                      .custom_schedule = schedule,
                      .recompute = seed % 2 == 0,
                      .bucket_bytes = 600,
                      .processes_per_replica = 3})
      .program();
}

/// Runs the commands of a segment as NCCL would at its worst, knowing nothing of their order across
/// streams: a send meets whichever receive is at the head of its peer's stream. False if it hangs.
bool ends_without_buffering(const Program& program, const std::vector<Command>& commands) {
  std::map<int, std::deque<const Command*>> queues;
  for (const Command& command : commands) {
    queues[command.stream].push_back(&command);
  }
  std::set<int> recorded;
  const auto at_head = [&](int device, CommandKind kind, int peer) {
    const auto& queue = queues[stream_of(device, Lane::communication)];
    return !queue.empty() && queue.front()->kind == kind && queue.front()->peer == peer;
  };
  std::size_t left = commands.size();
  for (std::size_t before = 0; left != std::exchange(before, left);) {
    for (auto& [stream, queue] : queues) {
      if (queue.empty()) {
        continue;
      }
      const Command& head = *queue.front();
      std::vector<int> ending{stream};
      bool ready =
          head.kind != CommandKind::receive &&
          (head.kind != CommandKind::wait || head.earlier_run || recorded.contains(head.event));
      if (head.kind == CommandKind::send) {
        ready = at_head(head.peer, CommandKind::receive, head.device());
        ending.push_back(stream_of(head.peer, Lane::communication));
      } else if (head.kind == CommandKind::collective) {
        const int other = (head.device() + program.devices_per_replica()) % program.device_count();
        ready = at_head(other, CommandKind::collective, kNone);
        ending.push_back(stream_of(other, Lane::communication));
      } else if (head.kind == CommandKind::record) {
        recorded.insert(head.event);
      }
      for (std::size_t i = 0; ready && i < ending.size(); ++i, --left) {
        queues[ending[i]].pop_front();
      }
    }
  }
  return left == 0;
}

TEST(Verifier, WhatItAcceptsEndsWithoutBuffering) {
  for (int seed = 0; seed < 60; ++seed) {
    const Program program = across_processes(seed);
    for (const Segment& segment : program.segments) {
      EXPECT_TRUE(ends_without_buffering(program, segment.commands)) << seed;
    }
  }
}

TEST(Verifier, RejectsASendThatChangesPlacesWithItsDevicesNextCommunication) {
  int hanging = 0;
  for (int seed = 0; seed < 4; ++seed) {
    Program program = across_processes(seed);
    std::map<int, Command*> latest;
    for (Command& command : training_commands(program)) {
      Command* const earlier =
          command.meets() ? std::exchange(latest[command.stream], &command) : nullptr;
      if (earlier != nullptr && earlier->kind == CommandKind::send) {
        std::swap(*earlier, command);
        // Two terms of one gradient look alike, and it is their ranges that give them away.
        EXPECT_ERROR(verify(program), Error, "the verifier refused");
        hanging += ends_without_buffering(program, training_commands(program)) ? 0 : 1;
        std::swap(*earlier, command);
      }
    }
  }
  EXPECT_GT(hanging, 20);
}

TEST(Verifier, RejectsCopiesAndEventsBetweenProcesses) {
  Program program = pipelined_replicas();
  program.options.processes_per_replica = 3;
  EXPECT_ERROR(verify(program), Error, "another replica or process");
  for (Segment& segment : program.segments) {
    std::erase_if(segment.commands, [](const Command& c) { return c.kind == CommandKind::wait; });
  }
  EXPECT_ERROR(verify(program), Error, "cannot reach");
}

TEST(Verifier, RejectsAMessageOffTheCommunicationStream) {
  Program program = across_processes(1);
  Command& send =
      *first_command(program, [](const Command& c) { return c.kind == CommandKind::send; });
  send.stream = stream_of(send.device(), Lane::send);
  EXPECT_ERROR(verify(program), Error, "would deadlock");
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
