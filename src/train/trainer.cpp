#include <millrace/trainer.hpp>

#include "support/text.hpp"
#include "train/engine.hpp"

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

Trainer::Trainer(const Plan& plan, const Devices& devices, const Optimizer& optimizer,
                 const TrainerOptions& options)
    : engine_(std::make_unique<training::Engine>(plan, devices, optimizer, options)) {}

Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

StepResult Trainer::step(const Batch& batch) {
  StepResult result = forward_backward(batch);
  if (engine_->options().clip_grad_norm > 0) {
    clip_grad_norm(engine_->options().clip_grad_norm);
  }
  update();
  return result;
}

StepResult Trainer::forward_backward(const Batch& batch, Accumulate accumulate) {
  return engine_->forward_backward(batch, accumulate);
}

void Trainer::clip_grad_norm(double max_norm) {
  engine_->clip_grad_norm(max_norm);
}

void Trainer::update() {
  engine_->update();
}

Evaluation Trainer::evaluate(const Batch& batch) {
  return engine_->evaluate(batch, true);
}

TensorMap Trainer::predict(const Batch& batch) {
  return engine_->evaluate(batch, false).outputs;
}

TensorMap Trainer::weights() {
  return engine_->weights();
}

TensorMap Trainer::gradients() {
  return engine_->gradients();
}

std::vector<Timeline> Trainer::timelines() {
  return engine_->timelines();
}

void Trainer::synchronize() {
  engine_->executor().synchronize();
}

std::int64_t Trainer::steps() const {
  return engine_->steps();
}

const Plan& Trainer::plan() const {
  return engine_->plan();
}

}  // namespace millrace
