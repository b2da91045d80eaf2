#include <algorithm>
#include <cmath>

#include "plan/program.hpp"
#include "report/tables.hpp"
#include "report/words.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace millrace {
namespace report {
namespace {

// Smaller shares of a step are within the noise of a measurement.
constexpr double kNotableShare = 0.03;
constexpr double kNotableBubble = 0.08;
constexpr double kNotableImbalance = 1.1;
constexpr double kNotableOptimizer = 0.2;
constexpr double kNotableError = 0.1;

struct Finding {
  /// Ranks the findings: the share of the step that could be saved, or above 1 to come first.
  double weight = 0;
  std::string text;
};

using Findings = std::vector<Finding>;

std::string rounded_percent(double share) {
  return fmt::format("{:.0f}%", 100 * share);
}

/// For each device of a replica, the mean over the replicas.
std::vector<Breakdown> mean_replica(const Study& study, const Timeline& step) {
  std::vector<Breakdown> mean(study.plan.device_count() / study.plan.options().replicas);
  // A measured step holds only the replicas of this process.
  const auto replicas = static_cast<int>(step.devices.size() / mean.size());
  for (std::size_t device = 0; device < step.devices.size(); ++device) {
    for (const Part& part : kParts) {
      mean[device % mean.size()].*part.seconds += step.devices[device].*part.seconds / replicas;
    }
  }
  return mean;
}

/// How much of the predicted step another plan saves.
double predicted_gain(const Study& study, double seconds) {
  return study.predicted ? 1 - seconds / study.predicted->step_seconds : 0;
}

void find_imbalance(const Study& study, const Timeline& step, Findings& found) {
  std::vector<double> work;
  double total = 0;
  for (const Breakdown& device : mean_replica(study, step)) {
    total += work.emplace_back(device.forward + device.backward);
  }
  const auto slowest = std::max_element(work.begin(), work.end());
  const auto fastest = std::min_element(work.begin(), work.end());
  double gain = 0;
  std::string cut;
  if (study.alternatives) {
    const Prediction& best = study.alternatives->best;
    if (best.plan.options().split_before != study.plan.options().split_before) {
      gain = predicted_gain(study, best.timeline.step_seconds);
      cut = support::join(best.plan.options().split_before);
    }
  }
  const bool better_cut = gain >= kNotableShare;
  if (*fastest > 0 && *slowest >= kNotableImbalance * *fastest) {
    const bool chunks = study.plan.schedule().stages > std::ssize(work);
    std::string remedy = "move work from the one to the other";
    if (better_cut) {
      remedy = fmt::format("cut before {}, which is predicted to save {} of the step", cut,
                           rounded_percent(gain));
    } else if (study.alternatives) {
      remedy = "no other cut is predicted to be clearly faster";
    }
    const double excess = (*slowest - total / std::ssize(work)) / step.step_seconds;
    found.push_back(
        {study.alternatives && !better_cut ? 0 : std::max(excess, gain),
         fmt::format("{} {} takes {:.1f}x as long as {} {}; {}.", chunks ? "Device" : "Stage",
                     slowest - work.begin(), *slowest / *fastest, chunks ? "device" : "stage",
                     fastest - work.begin(), remedy)});
  } else if (better_cut) {
    found.push_back({gain, fmt::format("A cut before {} is predicted to save {} of the step.", cut,
                                       rounded_percent(gain))});
  }
}

/// Hands each remedy out once, and only those that gain clearly and do not contradict each other.
class Advice {
 public:
  explicit Advice(const Study& study) : left_(study.remedies) {
    // A sweep has its own answer on the micro-batches.
    std::erase_if(left_, [&](const Remedy& remedy) {
      return remedy.gain < kNotableShare ||
             (!study.sweep.empty() && remedy.kind == RemedyKind::micro_batches);
    });
    if (std::ranges::count(left_, RemedyKind::micro_batches, &Remedy::kind) > 0) {
      std::erase_if(left_, [](const Remedy& remedy) { return remedy.kind == RemedyKind::batch; });
    }
  }

  /// "; --schedule zb-h1 is predicted to save 9% of the step", for each of these kinds that is
  /// left.
  std::string take(std::initializer_list<RemedyKind> kinds) {
    std::string text;
    for (const RemedyKind kind : kinds) {
      if (const auto found = std::ranges::find(left_, kind, &Remedy::kind); found != left_.end()) {
        text += "; " + sentence(*found);
        left_.erase(found);
      }
    }
    return text;
  }

  /// A setting that helps is worth a finding even if no cause called for it.
  void finish(Findings& found) const {
    for (const Remedy& remedy : left_) {
      if (remedy.kind == RemedyKind::schedule || remedy.kind == RemedyKind::micro_batches) {
        found.push_back({remedy.gain, "Using " + sentence(remedy) + "."});
      }
    }
  }

 private:
  static std::string sentence(const Remedy& remedy) {
    return fmt::format("{} is predicted to save {} of the {}", remedy.change,
                       rounded_percent(remedy.gain),
                       remedy.kind == RemedyKind::batch ? "time for each row" : "step");
  }

  std::vector<Remedy> left_;
};

/// Judges the schedule by the busiest device, since the others also idle when the cut is uneven.
void find_bubble(const Study& study, const Timeline& step, Advice& advice, Findings& found) {
  const std::vector<Breakdown> devices = mean_replica(study, step);
  const Breakdown& busiest =
      *std::max_element(devices.begin(), devices.end(),
                        [](const Breakdown& a, const Breakdown& b) { return a.busy() < b.busy(); });
  const double share = busiest.bubble / step.step_seconds;
  if (devices.size() == 1 || share < kNotableBubble || busiest.bubble < busiest.waiting_for_host) {
    return;
  }
  const PlanOptions& options = study.plan.options();
  const int micro_batches = study.plan.schedule().micro_batches;
  const std::string cause =
      micro_batches == 1 ? "With one micro-batch the stages take turns"
      : !options.custom_schedule && options.schedule == "sequential"
          ? "The sequential schedule runs one stage at a time"
          : fmt::format("With {} micro-batches on {} devices the pipeline fills and drains",
                        micro_batches, devices.size());
  found.push_back({share, fmt::format("{}, and even the busiest device idles for {} of the step{}.",
                                      cause, rounded_percent(share),
                                      advice.take({RemedyKind::schedule, RemedyKind::micro_batches,
                                                   RemedyKind::batch}))});
}

/// The copy that costs most, and how it reaches a device that is at neither of its ends.
std::string worst_copy(const Study& study, const Timeline& step, int device) {
  for (const LedgerEntry& entry : ledger_entries(step)) {
    if (study.has_model && entry.activity != Activity::all_reduce) {
      return fmt::format(
          ", above all for '{}' ({} from {} to {}){}", entry.name,
          support::format_bytes(entry.bytes), place_text(entry.from), place_text(entry.to),
          entry.to == device ? ""
                             : fmt::format(", which delays {}, whose results device {} needs",
                                           place_text(entry.to), device));
    }
  }
  return "";
}

void find_waits(const Study& study, const Timeline& step, Advice& advice, Findings& found) {
  using enum RemedyKind;
  const auto worst = [&](double Breakdown::*part) {
    return static_cast<int>(std::ranges::max_element(step.devices, {}, part) -
                            step.devices.begin());
  };
  const auto note = [&](double Breakdown::*part, double least, const char* verb,
                        const std::string& rest, std::initializer_list<RemedyKind> remedies) {
    const double share = step.devices[worst(part)].*part / step.step_seconds;
    if (share >= least) {
      found.push_back({share, fmt::format("Device {} {} {} of the step {}{}.", worst(part), verb,
                                          rounded_percent(share), rest, advice.take(remedies))});
    }
  };
  note(&Breakdown::exposed_transfer, kNotableShare, "waits",
       "for transfers" + worst_copy(study, step, worst(&Breakdown::exposed_transfer)), {link});
  note(&Breakdown::exposed_all_reduce, kNotableShare, "waits",
       study.plan.program().shares_runs()
           ? "for the other replicas' gradients and batch-norm statistics"
           : "for the all-reduce of gradients",
       {batch, link});
  note(&Breakdown::waiting_for_data, kNotableShare, "waits",
       "for the next batch; give the loader more workers, or faster storage", {});
  note(&Breakdown::waiting_for_host, kNotableShare, "waits", "for the host to launch work",
       {micro_batches, batch});
  note(&Breakdown::optimizer, kNotableOptimizer, "spends",
       "in the optimizer, whose time is the same for any batch", {batch});
}

void find_simpler_plans(const Study& study, Findings& found) {
  if (!study.alternatives || study.plan.device_count() == 1) {
    return;
  }
  const auto note = [&](const std::optional<Candidate>& plan, const std::string& subject,
                        double importance) {
    const double gain = plan && plan->fits ? predicted_gain(study, plan->step_seconds) : 0;
    if (gain >= kNotableShare) {
      found.push_back(
          {importance * gain,
           fmt::format("{} predicted to be faster, at {} a step against {}, if {} fit a device.",
                       subject, seconds_text(plan->step_seconds),
                       seconds_text(study.predicted->step_seconds),
                       support::format_bytes(plan->device_bytes))});
    }
  };
  if (fastest_run(study.sweep, RunKind::one_device) == nullptr) {
    note(study.alternatives->one_device, "One device is", 1);
  }
  // Replicas gain all that the pipeline's faults lose together, so their whole gain would always
  // rank above each fault.
  if (study.plan.options().stages > 1) {
    note(study.alternatives->plain_replicas,
         fmt::format("Without a cut, {} plain replicas are", study.plan.device_count()), 0.25);
  }
}

void find_best_run(const Study& study, Findings& found) {
  const SweepRun* best = fastest_run(study.sweep, RunKind::pipelined);
  if (best == nullptr) {
    return;
  }
  const auto seconds = [](const SweepRun* run) { return run->seconds().value_or(1); };
  std::vector<std::string> sizes{
      fmt::format("{} ({})", best->micro_batch_size, series_text(*best))};
  for (const SweepRun& run : study.sweep) {
    if (run.tied) {
      sizes.push_back(fmt::format("{} ({})", run.micro_batch_size, series_text(run)));
    }
  }
  std::string text =
      fmt::format("{} {}, at {}{} a step",
                  sizes.size() == 1 ? "The best micro-batch size is"
                                    : "No order shows among the best micro-batch sizes,",
                  support::join(sizes, 4), best->measured_seconds ? "" : "a predicted ",
                  seconds_text(seconds(best)));
  const SweepRun* one = fastest_run(study.sweep, RunKind::one_device);
  if (one != nullptr) {
    const double speed_up = seconds(one) / seconds(best);
    text += speed_up >= 1 ? fmt::format(": {:.2f}x the speed of one device", speed_up)
                          : fmt::format(", but one device is {:.2f}x as fast", 1 / speed_up);
  }
  found.push_back({3, text + "."});
  if (best->starves_batch_norm) {
    const SweepRun* sound = best_for_training(study.sweep);
    found.push_back(
        {2.5, fmt::format("That size leaves batch norm fewer than {} rows, from which it learns "
                          "worse. {}.",
                          kBatchNormRows,
                          sound == nullptr
                              ? std::string("No size in this sweep keeps them")
                              : fmt::format("The fastest that keeps them is {} ({}), at {} a step",
                                            sound->micro_batch_size, series_text(*sound),
                                            seconds_text(seconds(sound))))});
  }
}

void find_doubts(const Study& study, Findings& found) {
  if (!study.measured) {
    return;
  }
  if (study.shared_hardware) {
    found.push_back({2,
                     "The devices share a GPU or cores and slow each other down, so these times do "
                     "not show what separate devices gain."});
  } else if (study.predicted &&
             std::abs(study.predicted->step_seconds / study.measured->step_seconds - 1) >
                 kNotableError) {
    found.push_back(
        {-1, fmt::format("The step took {} where {} was predicted, so take the "
                         "predictions as rough; other work may have disturbed a timing.",
                         seconds_text(study.measured->step_seconds),
                         seconds_text(study.predicted->step_seconds))});
  }
}

Findings find_all(const Study& study) {
  Findings found;
  const std::optional<Timeline>& step = study.measured ? study.measured : study.predicted;
  if (step && step->step_seconds > 0 && !step->devices.empty()) {
    find_imbalance(study, *step, found);
    Advice advice(study);
    find_bubble(study, *step, advice, found);
    find_waits(study, *step, advice, found);
    advice.finish(found);
    find_simpler_plans(study, found);
    if (std::none_of(found.begin(), found.end(), [](const Finding& f) { return f.weight > 0; })) {
      found.push_back(
          {1, fmt::format("The {} for {} of the step; no one cause of idling stands out.",
                          step->devices.size() == 1 ? "device computes" : "devices compute",
                          rounded_percent(1 - step->bubble_fraction()))});
    }
  }
  find_best_run(study, found);
  find_doubts(study, found);
  return found;
}

}  // namespace
}  // namespace report

std::vector<std::string> findings(const Study& study) {
  report::Findings found = report::find_all(study);
  std::stable_sort(found.begin(), found.end(),
                   [](const auto& a, const auto& b) { return a.weight > b.weight; });
  std::vector<std::string> sentences;
  sentences.reserve(found.size());
  for (const report::Finding& finding : found) {
    sentences.push_back(support::printable(finding.text));
  }
  return sentences;
}

}  // namespace millrace
