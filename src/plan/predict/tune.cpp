#include <algorithm>
#include <set>
#include <utility>

#include <millrace/planner.hpp>

#include "plan/predict/profile.hpp"
#include "plan/predict/tuning.hpp"
#include "plan/program.hpp"
#include "plan/request.hpp"
#include "plan/schedule/built_in.hpp"
#include "plan/verify/verify.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

/// Beyond this the bubble is a few percent, and only a memory limit calls for more.
constexpr std::int64_t kMicroBatchesPerDevice = 32;
/// Likewise for the micro-batches times the stages, past which planning takes long.
constexpr std::int64_t kMostVisitsTried = 16'384;
/// What the search for a better cut may simulate: at most this many plans, and this many actions.
constexpr int kMostRefinements = 48;
constexpr std::int64_t kMostRefinedVisits = 8192;
/// The actions that the quick model may play to cut each candidate, and to cut the best one again.
constexpr std::int64_t kCutEffort = 500'000;
constexpr std::int64_t kFinalCutEffort = 10'000'000;
/// A candidate with more visits than this is not simulated if the quick model already finds it this
/// much slower than the best.
constexpr std::int64_t kCheapVisits = 512;
constexpr double kHopeless = 1.03;
/// A plan that is later in the list of candidates, and so more intricate, must gain this much.
constexpr double kWorthwhileGain = 0.005;

/// 1, 2, 3, 4, 6, 8, 12, ..., and the numbers that divide a replica's rows evenly.
std::set<std::int64_t> micro_batch_counts(const nn::Network& network, const PlanOptions& options) {
  const std::int64_t most =
      std::min<std::int64_t>(planning::most_micro_batches(network, options), 1 << 16);
  std::set<std::int64_t> counts{most};
  for (std::int64_t power = 1; power <= most; power *= 2) {
    counts.insert({power, std::min(most, power + power / 2)});
  }
  for (std::int64_t count = 1; count <= std::min<std::int64_t>(most, 64); ++count) {
    if (options.batch / std::max(options.replicas, 1) % count == 0) {
      counts.insert(count);
    }
  }
  return counts;
}

PlanOptions with_count(PlanOptions options, std::int64_t micro_batches) {
  options.micro_batches = static_cast<int>(micro_batches);
  options.micro_batch_size = 0;
  return options;
}

/// What the smallest of the profile's GPUs leaves for a plan; 0 if that is not known.
std::int64_t limit_of_gpus(const Profile& profile) {
  std::int64_t least = profile.data().devices.front().plannable_bytes;
  for (const planning::DeviceProfile& device : profile.data().devices) {
    least = std::min(least, device.plannable_bytes);
  }
  return least;
}

bool awaits_search(const PlanOptions& options) {
  return options.schedule == planning::kSearch && !options.custom_schedule;
}

/// The plan of options whose cut is named, and any schedule that they leave to search for.
Prediction simulate_draft(const Model& model, const PlanOptions& options, const Profile& profile,
                          TuneOptions limits) {
  const auto simulate = [&](const PlanOptions& own) {
    if (limits.on_candidate) {
      limits.on_candidate();
    }
    const Plan drafted = planning::draft(model, own);
    return Prediction{drafted, predict(drafted, profile)};
  };
  Prediction start = simulate(options);
  if (!awaits_search(options)) {
    return start;
  }
  if (limits.in_flight == 0 &&
      (limits.memory_limit == 0 || limits.memory_limit == limit_of_gpus(profile))) {
    limits.in_flight = start.plan.options().stages;
  }
  const double latency =
      std::max(profile.link(0, 1).latency, profile.data().network.value_or(Link{}).latency);
  return planning::with_searched_schedule(start, limits, latency, simulate);
}

class Search {
 public:
  Search(const Model& model, const Profile& profile, const PlanOptions& options, TuneOptions limits)
      : model_(model),
        network_(planning::network_for(model, options)),
        profile_(profile),
        limits_(std::move(limits)) {
    planning::require_profile_fits(profile, network_, options.precision);
  }

  /// Tries what is open. What cannot be planned is passed over, unless nothing can.
  void explore(const PlanOptions& options, const TuneOptions& open) {
    PlanOptions variant = options;
    const bool any_schedule = open.choose_schedule && !options.custom_schedule;
    for (const std::string& name :
         any_schedule ? planning::auto_schedules(options.chunks) : std::vector{options.schedule}) {
      variant.schedule = name;
      if (any_schedule && awaits_search(variant) && best_) {
        // Searching is too slow for each count.
        const Schedule& best = best_->plan.schedule();
        if (std::int64_t{best.stages} * best.micro_batches <= kMostVisitsTried) {
          attempt(open.choose_micro_batches ? with_count(variant, best.micro_batches) : variant);
        }
        continue;
      }
      if (!open.choose_micro_batches || options.custom_schedule) {
        attempt(variant);
        continue;
      }
      for (const std::int64_t count : micro_batch_counts(network_, options)) {
        const std::int64_t devices = best_ ? best_->plan.options().stages : 0;
        if (best_ &&
            (count > kMicroBatchesPerDevice * devices ||
             count * devices * planning::chunks_of(name, options.chunks) > kMostVisitsTried)) {
          break;
        }
        attempt(with_count(variant, count));
      }
    }
  }

  /// Simulates the cuts that the quick model ranks next, and then moves one cut at a time while the
  /// simulation gains. That accounts for the host, the replicas and the memory limit.
  void refine_cut() {
    if (!best_) {
      return;
    }
    const Plan first = best_->plan;
    const planning::StageGraph& graph = first.program().graph;
    const std::int64_t visits =
        std::int64_t{graph.stages()} * first.schedule().micro_batches * first.options().replicas;
    std::int64_t budget = std::min<std::int64_t>(kMostRefinements, kMostRefinedVisits / visits);
    PlanOptions recut = first.options();
    for (const planning::RankedCut& cut : planning::cuts_by_profile(
             network_, planning::resolve_request(network_, recut), profile_, kFinalCutEffort)) {
      if (std::exchange(recut.split_before, cut.split_before) != cut.split_before &&
          budget-- >= 0) {
        attempt(recut, 0);
      }
    }
    for (int cut = 1; cut < graph.stages(); ++cut) {
      for (const int direction : {-1, 1}) {
        // A convolution and its batch norm alternate, so a gain may take a few moves to show.
        for (int distance = 1; distance <= 3 && budget > 0; ++distance) {
          const std::vector<int> edges = best_->plan.program().graph.edges;
          const int moved = edges[cut] + direction * distance;
          if (moved <= edges[cut - 1] || moved >= edges[cut + 1]) {
            break;
          }
          PlanOptions options = best_->plan.options();
          options.split_before[cut - 1] = network_.nodes[graph.layers[moved]].name;
          --budget;
          attempt(options, 0);
          distance = best_->plan.program().graph.edges == edges ? distance : 0;
        }
      }
    }
  }

  /// If the best schedule was searched for another cut, searches for this one.
  void search_again() {
    if (!best_ || best_->lower_bound || best_->plan.options().schedule != planning::kSearch) {
      return;
    }
    PlanOptions options = best_->plan.options();
    options.custom_schedule.reset();
    Prediction again = simulate_draft(model_, options, profile_, limits_);
    best_->lower_bound = again.lower_bound;
    keep_if_better(std::move(again), 0);
  }

  [[nodiscard]] const std::optional<Prediction>& best() const { return best_; }

  [[nodiscard]] std::vector<Candidate> fastest_first() const {
    std::vector<Candidate> sorted = candidates_;
    std::stable_sort(sorted.begin(), sorted.end(), [](const Candidate& a, const Candidate& b) {
      return a.step_seconds < b.step_seconds;
    });
    return sorted;
  }

  [[noreturn]] void refuse() const {
    if (candidates_.empty()) {
      std::rethrow_exception(refusal_);
    }
    const Candidate& smallest = *std::min_element(
        candidates_.begin(), candidates_.end(),
        [](const Candidate& a, const Candidate& b) { return a.device_bytes < b.device_bytes; });
    if (limits_.memory_limit == 0 || smallest.device_bytes <= limits_.memory_limit) {
      planning::refuse_in_flight(planning::in_flight(planning::draft(model_, smallest.options)),
                                 limits_.in_flight);
    }
    support::fail<OutOfMemory>(
        "no plan fits in {} per device: the smallest needs {}; raise the limit, or use more "
        "devices, a smaller batch or recomputation",
        support::format_bytes(limits_.memory_limit), support::format_bytes(smallest.device_bytes));
  }

 private:
  void attempt(PlanOptions options, double gain = kWorthwhileGain) {
    try {
      if (options.split_before.empty()) {
        const planning::Request request = planning::resolve_request(network_, options);
        const planning::RankedCut cut =
            planning::cuts_by_profile(network_, request, profile_, kCutEffort).front();
        options.split_before = cut.split_before;
        if (!awaits_search(options) && is_hopeless(request, cut.period)) {
          return;
        }
      }
      keep_if_better(simulate_draft(model_, options, profile_, limits_), gain);
    } catch (const InvalidArgument&) {
      refusal_ = refusal_ ? refusal_ : std::current_exception();
    }
  }

  [[nodiscard]] bool is_hopeless(const planning::Request& request, double period) const {
    const Schedule& schedule = request.schedules[0];
    const std::int64_t visits = std::int64_t{schedule.stages} * schedule.micro_batches;
    // One thread launches a visit's two passes and two copies, at the least.
    const bool one_thread = request.options.processes_per_replica == 1 && !profile_.data().network;
    const double launching = one_thread ? 4 * static_cast<double>(visits - schedule.micro_batches) *
                                              profile_.data().devices[0].launch
                                        : 0;
    return best_ && visits * request.options.replicas > kCheapVisits &&
           std::max(period, launching) > kHopeless * best_->timeline.step_seconds;
  }

  void keep_if_better(Prediction tried, double gain) {
    const Candidate& entry = candidates_.emplace_back(planning::candidate_of(tried, limits_));
    if (entry.fits && (!best_ || entry.step_seconds < (1 - gain) * best_->timeline.step_seconds)) {
      best_ = std::move(tried);
    }
  }

  const Model& model_;
  nn::Network network_;
  const Profile& profile_;
  TuneOptions limits_;
  std::vector<Candidate> candidates_;
  std::optional<Prediction> best_;
  std::exception_ptr refusal_;
};

/// The fastest plan without a pipeline. If none fits, the fastest that does not.
std::optional<Candidate> unpipelined(const Model& model, const PlanOptions& chosen, int replicas,
                                     const Profile& profile, const TuneOptions& limits) {
  PlanOptions options = with_count(chosen, 1);
  options.stages = 1;
  options.replicas = replicas;
  options.processes_per_replica = 1;
  options.split_before.clear();
  options.schedule = "1f1b";
  options.chunks = 0;
  options.custom_schedule.reset();
  options.workspace_bytes = 0;
  Search search(model, profile, options, limits);
  search.explore(options, {});
  if (!search.best()) {  // More micro-batches only serve to save memory.
    search.explore(options, {.choose_micro_batches = true});
  }
  if (const std::optional<Prediction>& best = search.best()) {
    return planning::candidate_of(*best, limits);
  }
  const std::vector<Candidate> all = search.fastest_first();
  return all.empty() ? std::nullopt : std::optional(all.front());
}

/// The same plan with the other of stages and replicas on neighbouring ranks, if that changes what
/// crosses the network.
std::optional<Candidate> with_other_neighbours(const Model& model, const Plan& chosen,
                                               const Profile& profile, const TuneOptions& limits) {
  PlanOptions options = chosen.options();
  if (options.stages == 1 || options.replicas == 1 ||
      !profile.data().on_different_hosts(0, chosen.device_count() - 1)) {
    return std::nullopt;
  }
  if (!chosen.program().splits_replicas()) {
    options.processes_per_replica = options.stages;
    options.neighbours = Neighbours::stages;
  }
  options.neighbours =
      options.neighbours == Neighbours::stages ? Neighbours::replicas : Neighbours::stages;
  const Plan other = planning::draft(model, options);
  return planning::candidate_of({other, predict(other, profile)}, limits);
}

}  // namespace

Prediction planning::best_within(const Model& model, const PlanOptions& options,
                                 const Profile& profile, const TuneOptions& limits) {
  TuneOptions own = limits;
  own.memory_limit = limits.memory_limit > 0 ? limits.memory_limit : limit_of_gpus(profile);
  Search search(model, profile, options, own);
  search.explore(options, {});
  const std::optional<Prediction>& best = search.best();
  if (!best) {
    search.refuse();
  }
  return *best;
}

Tuning tune(const Model& model, const PlanOptions& options, const Profile& profile,
            const TuneOptions& given) {
  TuneOptions tune_options = given;
  if (given.memory_limit == 0 &&
      (given.choose_micro_batches || given.choose_schedule || awaits_search(options))) {
    tune_options.memory_limit = limit_of_gpus(profile);
  }
  if (tune_options.memory_limit < 0) {
    support::fail("the memory limit is {} bytes; give a positive one, or 0 for none",
                  tune_options.memory_limit);
  }
  planning::require_between("the number of micro-batches in flight", given.in_flight, 0, 1 << 30);
  Search search(model, profile, options, tune_options);
  search.explore(options, tune_options);
  if (options.split_before.empty()) {
    search.refine_cut();
    if (!options.custom_schedule) {
      search.search_again();
    }
  }
  const std::optional<Prediction>& best = search.best();
  if (!best) {
    search.refuse();
  }
  Tuning tuning{*best, search.fastest_first()};
  const Plan& chosen = tuning.best.plan;
  planning::verify(chosen.program());
  if (chosen.device_count() > 1) {
    tuning.one_device = unpipelined(model, chosen.options(), 1, profile, tune_options);
  }
  if (chosen.options().stages > 1) {
    tuning.plain_replicas =
        unpipelined(model, chosen.options(), chosen.device_count(), profile, tune_options);
  }
  tuning.other_neighbours = with_other_neighbours(model, chosen, profile, tune_options);
  tuning.reasons = planning::explain(tuning, options, tune_options);
  if (tune_options.memory_limit != given.memory_limit) {
    tuning.reasons.push_back(
        fmt::format("A device may hold {}, which leaves {} of each GPU for the driver, the "
                    "libraries and graphs.",
                    support::format_bytes(tune_options.memory_limit),
                    support::format_bytes(planning::kReservedGpuBytes)));
  }
  return tuning;
}

std::vector<std::int64_t> rows_to_profile(const Model& model, const PlanOptions& options,
                                          const TuneOptions& tune_options) {
  const nn::Network network = planning::network_for(model, options);
  std::set<std::int64_t> sizes;
  PlanOptions first = options;
  if (tune_options.choose_schedule && options.chunks > 1) {
    first.schedule = planning::auto_schedules(options.chunks).front();
  }
  if (!tune_options.choose_micro_batches || options.custom_schedule) {
    for (const auto& replica : planning::resolve_request(network, first).rows) {
      sizes.insert({replica.front().count, replica.back().count});
    }
    return {sizes.begin(), sizes.end()};
  }
  // Time is close to linear in the rows between sizes that differ by a factor of two. A pipeline
  // gains nothing from one micro-batch, so that size is left to extrapolation.
  const planning::Request whole = planning::resolve_request(network, with_count(first, 1));
  const std::int64_t share = whole.rows[0][0].count;
  const std::int64_t most = std::min(planning::most_micro_batches(network, options),
                                     kMicroBatchesPerDevice * whole.options.stages);
  for (std::int64_t count = whole.options.stages > 1 ? 2 : 1; count < most; count *= 2) {
    sizes.insert((share + count - 1) / count);
  }
  sizes.insert(share / most);
  return {sizes.begin(), sizes.end()};
}

}  // namespace millrace
