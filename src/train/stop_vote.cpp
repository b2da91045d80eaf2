#include "train/stop_vote.hpp"

#include <algorithm>
#include <utility>

namespace millrace::training {
namespace {

/// Short steps share a vote, which would otherwise cost as much as they do.
constexpr double kSecondsBetweenVotes = 0.05;
constexpr double kLongestStride = 100;

}  // namespace

int StopVote::before_step(int reason) {
  if (processes_.size() == 1) {
    return reason;
  }
  if (++steps_since_vote_ < stride_) {
    return 0;
  }
  if (const int signal = travelling_.valid() ? count(travelling_.get()) : 0; signal != 0) {
    return signal;
  }
  travelling_ = std::async(std::launch::async, [processes = processes_, own = ballot(reason)] {
    return processes.all_gather(own);
  });
  return 0;
}

int StopVote::now(int reason) {
  if (travelling_.valid()) {
    travelling_.get();  // A rank keeps its reason, so the next ballots repeat it.
  }
  return count(processes_.all_gather(ballot(reason)));
}

/// A byte for the reason, and one for the stride.
std::string StopVote::ballot(int reason) {
  const double seconds = std::exchange(since_vote_, {}).seconds();
  const auto steps = static_cast<double>(std::exchange(steps_since_vote_, 0));
  const double stride = std::clamp(kSecondsBetweenVotes * steps / std::max(seconds, 1e-9), 1.0,
                                   std::min(2.0 * static_cast<double>(stride_), kLongestStride));
  return {static_cast<char>(reason), static_cast<char>(stride)};
}

int StopVote::count(const std::vector<std::string>& ballots) {
  stride_ = static_cast<unsigned char>(ballots.front()[1]);
  const auto first = std::find_if(ballots.begin(), ballots.end(),
                                  [](const std::string& ballot) { return ballot[0] != 0; });
  return first == ballots.end() ? 0 : static_cast<unsigned char>(first->front());
}

}  // namespace millrace::training
