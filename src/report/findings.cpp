#include <algorithm>
#include <cmath>

#include "plan/program.hpp"
#include "plan/request.hpp"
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

/// "more micro-batches", with the batch that this takes if batch norm would be left too few rows.
std::string more_micro_batches(const Study& study) {
  const PlanOptions& options = study.plan.options();
  const nn::Network& network = study.plan.program().network;
  const int count = study.plan.schedule().micro_batches;
  if (planning::row_floor(network, options) == 1 ||
      count < planning::most_micro_batches(network, options)) {
    return "more micro-batches";
  }
  const int wanted = std::max(2 * count, planning::kDefaultMicroBatchesPerDevice * options.stages);
  const std::int64_t rows = options.norm_rows > 0 ? options.norm_rows : kBatchNormRows;
  return fmt::format("a batch of {} in {} micro-batches (batch norm needs {} rows in each)",
                     rows * wanted * options.replicas, wanted, rows);
}

/// Leaves out what the step already does, and what a sweep has found to be slower.
std::string ramp_remedy(const Study& study, const Timeline& step) {
  const bool splits = std::any_of(step.spans.begin(), step.spans.end(), [](const Span& span) {
    return span.activity == Activity::weight_gradient;
  });
  const bool tried_more = std::any_of(study.sweep.begin(), study.sweep.end(), [&](const auto& run) {
    return run.measured_seconds && run.micro_batch_size < study.plan.micro_batch_rows()[0];
  });
  return fmt::format("use {}{}", tried_more ? "a larger batch" : more_micro_batches(study),
                     splits ? "" : ", or the zb-h1 schedule");
}

/// Judges the schedule by the busiest device, since the others also idle when the cut is uneven.
void find_bubble(const Study& study, const Timeline& step, Findings& found) {
  const std::vector<Breakdown> devices = mean_replica(study, step);
  const Breakdown& busiest =
      *std::max_element(devices.begin(), devices.end(),
                        [](const Breakdown& a, const Breakdown& b) { return a.busy() < b.busy(); });
  const double share = busiest.bubble / step.step_seconds;
  if (devices.size() == 1 || share < kNotableBubble) {
    return;
  }
  const PlanOptions& options = study.plan.options();
  const int micro_batches = study.plan.schedule().micro_batches;
  const std::string idle =
      fmt::format("even the busiest device idles for {} of the step", rounded_percent(share));
  if (micro_batches == 1) {
    found.push_back({share, "With one micro-batch the stages take turns, and " + idle + "; use " +
                                more_micro_batches(study) + "."});
  } else if (!options.custom_schedule && options.schedule == "sequential") {
    found.push_back(
        {share, "The sequential schedule runs one stage at a time, and " + idle + "; use 1f1b."});
  } else if (busiest.bubble > busiest.waiting_for_host) {
    // When the host is the limit, more micro-batches would only slow the step.
    found.push_back(
        {share, fmt::format("With {} micro-batches on {} devices, {} while the pipeline "
                            "fills and drains; {}.",
                            micro_batches, devices.size(), idle, ramp_remedy(study, step))});
  }
}

std::string transfer_remedy(const Study& study, const Timeline& step) {
  for (const LedgerEntry& entry : ledger_entries(step)) {
    if (study.has_model && entry.activity != Activity::all_reduce) {
      return fmt::format(", above all for '{}' ({} from {} to {}); {}", entry.name,
                         support::format_bytes(entry.bytes), place_text(entry.from),
                         place_text(entry.to),
                         entry.activity == Activity::transfer
                             ? "cut where the tensors are smaller, or use a faster link"
                             : "store the inputs as bytes, or use " + more_micro_batches(study) +
                                   " so that uploads overlap");
    }
  }
  return "; use a faster link";
}

void find_waits(const Study& study, const Timeline& step, Findings& found) {
  const auto note = [&](double Breakdown::*part, double least, const char* verb,
                        const std::string& rest) {
    const auto worst =
        std::max_element(step.devices.begin(), step.devices.end(),
                         [&](const Breakdown& a, const Breakdown& b) { return a.*part < b.*part; });
    const double share = (*worst).*part / step.step_seconds;
    if (share >= least) {
      found.push_back(
          {share, fmt::format("Device {} {} {} of the step {}.", worst - step.devices.begin(), verb,
                              rounded_percent(share), rest)});
    }
  };
  note(&Breakdown::exposed_transfer, kNotableShare, "waits",
       "for transfers" + transfer_remedy(study, step));
  note(&Breakdown::exposed_all_reduce, kNotableShare, "waits",
       study.plan.program().shares_runs()
           ? "for the other replicas' gradients and batch-norm statistics; use a batch that gives "
             "each replica whole runs of rows, or freeze the statistics"
           : "for the all-reduce of gradients; use a larger batch, or more stages and fewer "
             "replicas");
  note(&Breakdown::waiting_for_data, kNotableShare, "waits",
       "for the next batch; give the loader more workers, or faster storage");
  note(&Breakdown::waiting_for_host, kNotableShare, "waits",
       "for the host to launch work; use fewer, larger micro-batches, and leave the host a core");
  note(&Breakdown::optimizer, kNotableOptimizer, "spends",
       "in the optimizer, whose time is the same for any batch; use a larger batch");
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
  std::string text =
      fmt::format("The best micro-batch size is {} ({}), at {} a step", best->micro_batch_size,
                  series_text(*best), seconds_text(*best->measured_seconds));
  const SweepRun* one = fastest_run(study.sweep, RunKind::one_device);
  if (one != nullptr) {
    const double speed_up = *one->measured_seconds / *best->measured_seconds;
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
                                            seconds_text(*sound->measured_seconds)))});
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
    find_bubble(study, *step, found);
    find_waits(study, *step, found);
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
