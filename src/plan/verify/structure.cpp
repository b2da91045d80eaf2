#include <algorithm>
#include <tuple>

#include "plan/verify/verify.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

/// Where an event is recorded.
struct RecordPlace {
  int segment = kNone;
  std::size_t position = 0;
};

void check_ranges(const Program& program, SegmentKind kind, const Command& command) {
  if (command.stream < 0 || command.device() >= program.device_count()) {
    reject(program, kind, command, "is on a stream that does not exist");
  }
  for (const auto* ranges : {&command.reads, &command.writes}) {
    for (const Range& range : *ranges) {
      const bool reachable =
          command.kind == CommandKind::copy
              ? range.device == kHost ||
                    (range.device >= 0 && !program.apart(range.device, command.device()))
              : range.device == command.device();
      if (!reachable) {
        reject(program, kind, command, "touches memory that its device cannot reach");
      }
      const std::int64_t size = range.device == kHost
                                    ? program.segment(kind).host_bytes
                                    : program.layout_of(range.device).memory.total();
      if (range.begin < 0 || range.begin >= range.end || range.end > size) {
        reject(program, kind, command, "touches a range that is empty or outside the arena");
      }
    }
  }
  if (command.kind == CommandKind::copy &&
      (command.reads.size() != 1 || command.writes.size() != 1 ||
       command.reads[0].bytes() != command.writes[0].bytes())) {
    reject(program, kind, command, "copies between ranges of different sizes");
  }
}

void check_collectives(const Program& program, SegmentKind kind) {
  const std::vector<Command>& commands = program.segment(kind).commands;
  for (std::size_t first = 0; first < commands.size(); ++first) {
    const Command& lead = commands[first];
    if (lead.kind != CommandKind::collective) {
      continue;
    }
    for (int rank = 0; rank < program.options.replicas; ++rank) {
      const Command* part = first + rank < commands.size() ? &commands[first + rank] : nullptr;
      if (part == nullptr || part->kind != CommandKind::collective || part->writes.size() != 1 ||
          part->payload != lead.payload ||
          part->stream != stream_of(program.device_of(rank, lead.stage), Lane::communication) ||
          part->writes[0].begin != lead.writes[0].begin ||
          part->writes[0].end != lead.writes[0].end) {
        reject(program, kind, lead,
               fmt::format("is not what rank {} all-reduces at that point, which would deadlock or "
                           "mix gradients",
                           rank));
      }
    }
    first += program.options.replicas - 1;
  }
}

/// Messages have no tags: a device's next receive from a peer takes that peer's next send to it,
/// whatever it carries. With each send directly before its own receive, that is the right one.
void check_messages(const Program& program, SegmentKind kind) {
  const std::vector<Command>& commands = program.segment(kind).commands;
  const auto is_end = [](const Command& end, const Command& other) {
    return end.lane() == Lane::communication && end.peer == other.device() &&
           end.reads.size() == (end.kind == CommandKind::send ? 1 : 0) &&
           end.reads.size() + end.writes.size() == 1;
  };
  const auto content = [](const Command& end) {
    return std::tuple(end.payload, end.node, end.stage, end.micro_batch, end.buffer().bytes());
  };
  for (std::size_t position = 0; position < commands.size(); ++position) {
    const Command& send = commands[position];
    if (send.kind == CommandKind::receive) {
      reject(program, kind, send, "does not directly follow its send, so it could deadlock");
    }
    if (send.kind != CommandKind::send) {
      continue;
    }
    const Command& receive = commands[std::min(++position, commands.size() - 1)];
    if (receive.kind != CommandKind::receive || !is_end(send, receive) || !is_end(receive, send) ||
        content(send) != content(receive)) {
      reject(program, kind, send,
             fmt::format("is not what device {} receives at that point, which would deadlock or "
                         "mix tensors",
                         send.peer));
    }
    if (!program.apart(send.device(), send.peer) || send.device() / program.devices_per_replica() !=
                                                        send.peer / program.devices_per_replica()) {
      reject(program, kind, send, "does not go to another process of its replica");
    }
  }
}

std::vector<RecordPlace> find_records(const Program& program) {
  std::vector<RecordPlace> places(program.event_count);
  for (int segment = 0; segment < kSegments; ++segment) {
    const std::vector<Command>& commands = program.segments[segment].commands;
    for (std::size_t position = 0; position < commands.size(); ++position) {
      const Command& command = commands[position];
      const bool records = command.kind == CommandKind::record;
      if ((records || command.kind == CommandKind::wait) &&
          (command.event < 0 || command.event >= program.event_count ||
           (records && places[command.event].segment != kNone))) {
        reject(program, static_cast<SegmentKind>(segment), command,
               "names an event that does not exist or is recorded twice");
      }
      if (records) {
        places[command.event] = {segment, position};
      }
    }
  }
  return places;
}

}  // namespace

void reject(const Program& program, SegmentKind segment, const Command& command,
            const std::string& fault) {
  support::fail<Error>(
      "the verifier refused the program: in the {} segment, '{}' on device {} {}. This is a fault "
      "in "
      "Millrace; please report the model and the plan's options",
      segment_name(segment), describe(program, segment, command), command.device(), fault);
}

void verify_structure(const Program& program) {
  const std::vector<RecordPlace> records = find_records(program);
  for (int segment = 0; segment < kSegments; ++segment) {
    const auto kind = static_cast<SegmentKind>(segment);
    const std::vector<Command>& commands = program.segments[segment].commands;
    for (std::size_t position = 0; position < commands.size(); ++position) {
      const Command& command = commands[position];
      check_ranges(program, kind, command);
      if (command.kind != CommandKind::wait) {
        continue;
      }
      const RecordPlace& record = records[command.event];
      const bool in_this_run = record.segment == segment && record.position < position;
      if (record.segment == kNone || in_this_run == command.earlier_run) {
        reject(
            program, kind, command,
            "does not follow the record that it is meant for: it would deadlock or order nothing");
      }
      const int source = program.segments[record.segment].commands[record.position].device();
      if (program.apart(source, command.device())) {
        reject(program, kind, command, "belongs to another replica or process");
      }
    }
    check_collectives(program, kind);
    check_messages(program, kind);
  }
}

void verify(const Program& program) {
  verify_structure(program);
  verify_code(program);
  verify_order(program);
}

}  // namespace millrace::planning
