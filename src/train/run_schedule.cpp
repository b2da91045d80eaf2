#include "train/run_schedule.hpp"

#include <algorithm>

#include "nn/optimizer.hpp"
#include "support/text.hpp"
#include "train/trainer_impl.hpp"

namespace millrace::training {
namespace {

double base_rate(const Optimizer& optimizer) {
  return std::visit([](const auto& settings) { return settings.lr; }, optimizer);
}

/// The last step of a cosine, or 0 for another schedule.
std::int64_t cosine_end(const RateSchedule& schedule) {
  const auto* cosine = std::get_if<CosineRate>(&schedule);
  return cosine != nullptr ? cosine->start + cosine->steps : 0;
}

}  // namespace

void set_run_schedule(Members members, const TrainingOptions& options, std::int64_t steps,
                      const EarlierRates& earlier) {
  if (!options.cosine_decay && options.lr_warmup == 0) {
    return;
  }
  const Trainer::Impl& first = members[0].impl();
  const std::int64_t done = first.steps;
  const std::int64_t earlier_end = cosine_end(earlier.schedule);
  const ConstantRate earlier_opening = nn::opening_of(earlier.schedule);
  RateSchedule schedule = options.cosine_decay ? CosineRate{} : first.options.rate_schedule;
  // A new rate only scales a cosine that is under way. It is usually a lower one after a
  // divergence, and starting again from the top of the curve could raise the rate instead.
  const bool anew = schedule.index() != earlier.schedule.index() ||
                    options.lr_warmup != earlier_opening.warmup ||
                    (earlier_end > 0 && earlier_end <= done &&
                     base_rate(first.optimizer) != base_rate(earlier.optimizer));
  const std::int64_t start = anew ? done : std::min(earlier_opening.start, done);
  if (options.cosine_decay) {
    schedule = CosineRate{.steps = std::max<std::int64_t>(steps - start, 1)};
  }
  schedule = nn::with_opening(schedule, {options.lr_warmup, start});
  nn::require_valid(first.optimizer, schedule);
  for (int member = 0; member < members.size(); ++member) {
    members[member].impl().options.rate_schedule = schedule;
  }

  const std::int64_t end = cosine_end(schedule);
  if (anew && done > 0) {
    support::tell(options.on_note, "a new schedule starts after step {}: {}{} {}{}", done,
                  options.lr_warmup > 0 ? fmt::format("{} of warm-up, then ",
                                                      support::counted(options.lr_warmup, "step"))
                                        : "",
                  end > 0 ? "a cosine from" : "a constant rate of", base_rate(first.optimizer),
                  end > 0 ? fmt::format(" that ends at step {}", end) : "");
  } else if (done > 0 && end != earlier_end) {
    support::tell(options.on_note, "the cosine now ends at step {}, not {}", end, earlier_end);
  }
  if (done < steps && start + options.lr_warmup > steps) {
    support::tell(first.options.on_warning,
                  "the warm-up lasts until step {} and the run ends at step {}, so the rate never "
                  "reaches {}; give a shorter --lr-warmup",
                  start + options.lr_warmup, steps, base_rate(first.optimizer));
  }
}

}  // namespace millrace::training
