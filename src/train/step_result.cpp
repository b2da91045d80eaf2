#include <millrace/trainer.hpp>

#include "support/text.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {
namespace {

const training::Outcome& completed(const training::Outcome& outcome) {
  if (outcome.pending > 0) {
    outcome.executor->wait(outcome.ticket);
  }
  if (outcome.failure) {
    std::rethrow_exception(outcome.failure);
  }
  return outcome;
}

}  // namespace

std::int64_t StepResult::index() const {
  return outcome_->index;
}

double StepResult::learning_rate() const {
  return outcome_->learning_rate;
}

bool StepResult::ready() const {
  try {
    if (outcome_->pending > 0) {
      outcome_->executor->poll();
    }
  } catch (const Error&) {
    return true;  // Reading a value reports the failure, if it concerns this step.
  }
  return outcome_->pending <= 0;
}

double StepResult::loss() const {
  return completed(*outcome_).score.loss / static_cast<double>(outcome_->rows);
}

std::optional<double> StepResult::accuracy() const {
  const training::Score& score = completed(*outcome_).score;
  if (score.labels == 0) {
    return std::nullopt;
  }
  return static_cast<double>(score.correct) / static_cast<double>(score.labels);
}

std::optional<double> StepResult::gradient_norm() const {
  return completed(*outcome_).gradient_norm;
}

}  // namespace millrace
