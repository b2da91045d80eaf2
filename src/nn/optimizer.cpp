#include "nn/optimizer.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "support/text.hpp"

namespace millrace {
namespace {

/// Any optimizer's settings in Adam's terms, with SGD's momentum as beta1.
Adam settings_of(const Optimizer& optimizer) {
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) {
    return {sgd->lr, sgd->momentum, 0, 0, sgd->weight_decay};
  }
  if (const auto* adamw = std::get_if<AdamW>(&optimizer)) {
    return {adamw->lr, adamw->beta1, adamw->beta2, adamw->epsilon, adamw->weight_decay};
  }
  return std::get<Adam>(optimizer);
}

void require_setting(const char* name, double value, bool below_one) {
  const double limit = below_one ? 1 : std::numeric_limits<float>::max();
  const bool valid = value >= 0 && value < limit;
  if (!valid) {
    support::fail(
        "the {} is {}; use a {}", name, value,
        below_one ? "value from 0 up to, but not including, 1" : "finite value of 0 or more");
  }
}

}  // namespace

int state_count(const Optimizer& optimizer) {
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) {
    return sgd->momentum == 0 ? 0 : 1;
  }
  return 2;
}

namespace nn {

void require_valid(const Optimizer& optimizer, const RateSchedule& schedule) {
  const Adam settings = settings_of(optimizer);
  const bool sgd = std::holds_alternative<Sgd>(optimizer);
  require_setting("learning rate", settings.lr, false);
  require_setting("weight decay", settings.weight_decay, false);
  require_setting("epsilon", settings.epsilon, false);
  require_setting(sgd ? "momentum" : "first beta", settings.beta1, !sgd);
  require_setting("second beta", settings.beta2, true);
  if (const auto [warmup, start] = opening_of(schedule); warmup < 0 || start < 0) {
    support::fail("the rate schedule has a warm-up of {} steps and starts after {}; use 0 or more",
                  warmup, start);
  }
  if (const auto* cosine = std::get_if<CosineRate>(&schedule)) {
    require_setting("final learning rate", cosine->final_lr, false);
    if (cosine->steps < 1) {
      support::fail("the cosine rate lasts {} steps; set `steps` to the run's length",
                    cosine->steps);
    }
  }
}

core::OptimizerKind kind_of(const Optimizer& optimizer) {
  if (std::holds_alternative<Sgd>(optimizer)) {
    return core::OptimizerKind::sgd;
  }
  return std::holds_alternative<Adam>(optimizer) ? core::OptimizerKind::adam
                                                 : core::OptimizerKind::adamw;
}

ConstantRate opening_of(const RateSchedule& schedule) {
  return std::visit([](const auto& own) { return ConstantRate{own.warmup, own.start}; }, schedule);
}

RateSchedule with_opening(RateSchedule schedule, const ConstantRate& opening) {
  std::visit(
      [&](auto& own) {
        own.warmup = opening.warmup;
        own.start = opening.start;
      },
      schedule);
  return schedule;
}

double learning_rate(const Optimizer& optimizer, const RateSchedule& schedule, std::int64_t step) {
  const double initial = settings_of(optimizer).lr;
  const auto [warmup, start] = opening_of(schedule);
  const std::int64_t own_step = std::max<std::int64_t>(step - start, 1);
  if (own_step <= warmup) {
    return initial * (static_cast<double>(own_step) / static_cast<double>(warmup));
  }
  const auto* cosine = std::get_if<CosineRate>(&schedule);
  if (cosine == nullptr) {
    return initial;
  }
  const double progress = own_step > cosine->steps
                              ? 1
                              : static_cast<double>(own_step - 1 - warmup) /
                                    static_cast<double>(cosine->steps - warmup);
  return cosine->final_lr +
         (initial - cosine->final_lr) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

core::UpdateScalars update_scalars(const Optimizer& optimizer, double rate, std::int64_t step,
                                   const std::vector<std::int64_t>& missed_steps) {
  const Adam settings = settings_of(optimizer);
  core::UpdateScalars scalars;
  scalars.beta1 = static_cast<float>(settings.beta1);
  scalars.groups[0] = {static_cast<float>(rate), static_cast<float>(settings.weight_decay)};
  if (!std::holds_alternative<Sgd>(optimizer)) {
    scalars.beta2 = static_cast<float>(settings.beta2);
    scalars.one_minus_beta1 = static_cast<float>(1 - settings.beta1);
    scalars.one_minus_beta2 = static_cast<float>(1 - settings.beta2);
    // A zero would turn the padding between parameters into 0 / 0.
    scalars.epsilon =
        std::max(static_cast<float>(settings.epsilon), std::numeric_limits<float>::min());
    for (std::size_t cohort = 0; cohort < missed_steps.size(); ++cohort) {
      const std::int64_t own = step - missed_steps[cohort];
      scalars.cohorts[cohort] = {static_cast<float>(1 - std::pow(settings.beta1, own)),
                                 static_cast<float>(std::sqrt(1 - std::pow(settings.beta2, own)))};
    }
  }
  return scalars;
}

}  // namespace nn
}  // namespace millrace
