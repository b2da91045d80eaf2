#include "backend/mpi/watch.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "support/text.hpp"

namespace millrace::mpi {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr double kLongestInterval = 0.1;
constexpr auto kAlarmPatience = std::chrono::milliseconds(200);

}  // namespace

Watch::Watch(const Session& session, double timeout_seconds, core::Arrivals& arrivals)
    : control_(session.control),
      place_(session.place),
      next_((place_.index + 1) % place_.count),
      previous_((place_.index + place_.count - 1) % place_.count),
      previous_name_(fmt::format("rank {}", previous_)),
      timeout_(timeout_seconds),
      arrivals_(arrivals) {}

void Watch::set_roles(const std::vector<std::string>& roles) {
  const std::string& role = roles.at(previous_);
  previous_name_ = fmt::format("rank {}{}", previous_, role.empty() ? "" : " (" + role + ")");
}

Clock::duration Watch::interval() const {
  return std::chrono::duration_cast<Clock::duration>(
      Seconds(std::min(timeout_ / 20, kLongestInterval)));
}

void Watch::send(int rank, const Note& note) {
  Outgoing& outgoing = outgoing_.emplace_back(Outgoing{note});
  check(MPI_Isend(&outgoing.note, sizeof(Note), MPI_BYTE, rank, 0, control_, &outgoing.request),
        "MPI_Isend");
}

bool Watch::all_sent() {
  outgoing_.remove_if([](Outgoing& outgoing) { return test_all({&outgoing.request, 1}); });
  return outgoing_.empty();
}

/// One census follows another, until one finds that all ranks are leaving.
void Watch::take_census() {
  if (all_leaving_ || !test_all({&census_, 1})) {
    return;
  }
  arrivals_.set_first_missing_anywhere(answer_.first_missing);
  all_leaving_ = answer_.leaving != 0;
  if (!all_leaving_) {
    own_ = {arrivals_.first_missing(), leaving_ ? 1 : 0};
    check(MPI_Iallreduce(&own_, &answer_, 2, MPI_INT64_T, MPI_MIN, control_, &census_),
          "MPI_Iallreduce");
  }
}

std::optional<ProcessFailure> Watch::read_notes() {
  while (true) {
    int arrived = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, 0, control_, &arrived, &status), "MPI_Iprobe");
    if (arrived == 0) {
      return std::nullopt;
    }
    Note note;  // Small enough to have come whole, so receiving it cannot block.
    check(MPI_Recv(&note, sizeof(note), MPI_BYTE, status.MPI_SOURCE, 0, control_, &status),
          "MPI_Recv");
    if (note.kind == Kind::alarm) {
      return ProcessFailure{note.text.data(), note.number};
    }
    silent_seconds_ = 0;
    heard_farewell_ = heard_farewell_ || note.kind == Kind::farewell;
    if (note.kind == Kind::closed) {
      closed_before_[note.number] = note.announced;
    }
  }
}

/// Says what has gone wrong, or returns an empty string while all is well.
std::string Watch::diagnose(const Announced& announced, double elapsed) {
  silent_seconds_ += heard_farewell_ ? 0 : elapsed;
  if (silent_seconds_ >= timeout_) {
    return fmt::format(
        "{} has shown no sign of life for {} s: it died, was stopped or is cut off; look at "
        "its host and its log, or raise the timeout",
        previous_name_, timeout_);
  }
  // Unless all ranks announce as much, one has announced more than the rank before it. That rank
  // gets the length of the timeout to give a better reason itself.
  const bool deserted =
      std::any_of(closed_before_.begin(), closed_before_.end(), [&](const auto& closed) {
        const auto own = announced.find(closed.first);
        return own != announced.end() && own->second > closed.second;
      });
  deserted_seconds_ += deserted ? elapsed : 0;
  if (deserted_seconds_ >= timeout_) {
    return fmt::format(
        "{} has stopped working while rank {} still needs it; run the same steps and joint "
        "calls in every process",
        previous_name_, place_.index);
  }
  return {};
}

std::optional<ProcessFailure> Watch::patrol(const Announced& announced) {
  const Clock::time_point now = Clock::now();
  // A long gap means that this process was suspended, and most likely the whole job with it.
  const double elapsed =
      std::min(Seconds(now - std::exchange(patrolled_, now)).count(), timeout_ / 4);
  if (all_sent() && !said_farewell_ && now >= next_heartbeat_) {
    send(next_, {Kind::heartbeat});
    next_heartbeat_ = now + interval();
  }
  if (std::optional<ProcessFailure> told = read_notes()) {
    return told;
  }
  take_census();
  ProcessFailure found{diagnose(announced, elapsed)};
  if (found.message.empty()) {
    return std::nullopt;
  }
  raise_alarm(found);
  return found;
}

void Watch::close_channel(int channel, std::int64_t announced) {
  send(next_, {Kind::closed, channel, announced});
}

void Watch::raise_alarm(const ProcessFailure& failure) {
  Note note{Kind::alarm, failure.status};
  failure.message.copy(note.text.data(), note.text.size() - 1);
  const auto even_if_it_fails = [](const auto& action) {
    try {
      return action();
    } catch (const DeviceError&) {
      return false;  // The link to a dead rank must not keep the news from the living.
    }
  };
  for (int rank = next_; rank != place_.index; rank = (rank + 1) % place_.count) {
    even_if_it_fails([&] {
      send(rank, note);
      return true;
    });
  }
  const Clock::time_point deadline = Clock::now() + kAlarmPatience;
  while (!even_if_it_fails([&] { return all_sent(); }) && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// Heartbeats go on until all are leaving, however long the slowest rank takes. The farewell is the
// last note to the next rank, so none is left in flight.
bool Watch::leave() {
  leaving_ = true;
  if (!said_farewell_ && all_leaving_) {
    send(next_, {Kind::farewell});
    said_farewell_ = true;
  }
  return said_farewell_ && heard_farewell_ && all_sent();
}

}  // namespace millrace::mpi
