#include <millrace/ensemble.hpp>

#include "support/text.hpp"
#include "train/average.hpp"
#include "train/batch_ring.hpp"
#include "train/evaluation.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {
namespace {

/// Each member has streams of its own, which on the CPU are threads.
constexpr int kMaxMembers = 1024;

void require_ensemble(const Plan& plan, const Devices& devices, int members) {
  if (members < 1 || members > kMaxMembers) {
    support::fail("an ensemble cannot have {} members; give 1 to {}", members, kMaxMembers);
  }
  if (devices.size() == 0 || devices.size() % plan.device_count() != 0) {
    support::fail(
        "a member takes {0} devices but {1} were given; list a multiple of {0} (a name may repeat)",
        plan.device_count(), devices.size());
  }
}

}  // namespace

Ensemble::Ensemble(const Plan& plan, const Devices& devices, int members,
                   const Optimizer& optimizer, const TrainerOptions& options) {
  require_ensemble(plan, devices, members);
  const int width = plan.device_count();
  if (options.processes.size() > 1) {
    support::fail("an ensemble trains in one process; start one, or train a member in each");
  }
  TrainerOptions own = options;
  for (int index = 0; index < members; ++index, ++own.seed) {
    own.suggest_precision = options.suggest_precision && index == 0;
    const Devices own_devices = devices.slice(index % (devices.size() / width) * width, width);
    const std::string owner =
        fmt::format("member {} (seed {}, on {}): ", index, own.seed, own_devices.info(0).name);
    try {
      members_.emplace_back(plan, own_devices, optimizer, own).impl().executor.set_owner(owner);
    } catch (const OutOfMemory& error) {
      support::fail<OutOfMemory>("{}{}{}", owner, error.what(),
                                 index > 0 ? ", or fewer members" : "");
    }
  }
  if (!plan.options().inference_only) {
    ring_ = std::make_unique<training::BatchRing>(plan.program().network, plan.options().batch,
                                                  devices);
  }
}

Ensemble::Ensemble(Ensemble&& other) noexcept = default;
Ensemble::~Ensemble() = default;

Ensemble& Ensemble::operator=(Ensemble&& other) noexcept {
  if (this != &other) {
    members_ = std::move(other.members_);  // First, because the old ones may still read the ring.
    ring_ = std::move(other.ring_);
    failure_ = other.failure_;
  }
  return *this;
}

std::vector<StepResult> Ensemble::step(const Batch& batch) {
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  members_[0].impl().require_batch(batch);
  std::vector<StepResult> results;
  try {
    const Batch staged = ring_->stage(batch);
    // Every member starts before any gets its update, which is not needed until much later.
    for (Trainer& trainer : members_) {
      results.push_back(trainer.impl().enqueue_batch(staged, Accumulate::last));
      ring_->hold_for(results.back());
    }
    for (Trainer& trainer : members_) {
      if (const double max_norm = trainer.impl().options.clip_grad_norm; max_norm > 0) {
        trainer.clip_grad_norm(max_norm);
      }
      trainer.update();
    }
  } catch (...) {
    failure_ = std::current_exception();  // Some members may have taken this step, and some not.
    throw;
  }
  return results;
}

std::vector<Evaluation> Ensemble::evaluate_members(const Batch& batch, bool with_targets) {
  std::vector<runtime::Executor*> executors;
  executors.reserve(members_.size());
  for (Trainer& trainer : members_) {
    executors.push_back(&trainer.impl().executor);
  }
  return training::evaluate_on(executors, batch, with_targets);
}

EnsembleEvaluation Ensemble::evaluate(const Batch& batch) {
  EnsembleEvaluation result{evaluate_members(batch, true)};
  result.average = training::score_average(members_[0].impl().executor, result.members, batch);
  return result;
}

TensorMap Ensemble::predict(const Batch& batch) {
  return training::average_outputs(members_[0].plan().program().network,
                                   evaluate_members(batch, false));
}

void Ensemble::synchronize() {
  for (Trainer& trainer : members_) {
    trainer.synchronize();
  }
}

Trainer& Ensemble::member(int index) {
  if (index < 0 || index >= size()) {
    support::fail("there is no member {}; use 0 to {}", index, size() - 1);
  }
  return members_[index];
}

}  // namespace millrace
