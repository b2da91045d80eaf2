// Finds cuts in the quick model, so that the links and the schedule count as well as the balance.

#include <algorithm>
#include <map>

#include "plan/predict/profile.hpp"
#include "plan/predict/tuning.hpp"
#include "plan/schedule/built_in.hpp"
#include "plan/schedule/period.hpp"

namespace millrace::planning {
namespace {

constexpr std::size_t kCutsKept = 24;

/// For each layer, the bytes of one micro-batch that a cut before it would send forward.
std::vector<double> crossing_bytes(const nn::Network& network, const StageGraph& whole,
                                   double bytes_per_element) {
  const int layers = static_cast<int>(whole.layers.size());
  std::vector<int> layer_of(network.nodes.size(), layers - 1);  // Losses run with the last.
  for (int layer = 0; layer < layers; ++layer) {
    layer_of[whole.layers[layer]] = layer;
  }
  std::vector<int> last_reader(network.nodes.size(), 0);
  for (int node = 0; node < network.size(); ++node) {
    for (const int input : network.nodes[node].inputs) {
      last_reader[input] = layer_of[node];
    }
  }
  std::vector<double> bytes(layers + 1, 0);
  for (const int node : whole.layers) {
    for (int cut = layer_of[node] + 1; cut <= last_reader[node]; ++cut) {
      bytes[cut] +=
          static_cast<double>(element_count(network.nodes[node].shape())) * bytes_per_element;
    }
  }
  return bytes;
}

/// The times of any run of layers as any stage.
class LayerTimes {
 public:
  LayerTimes(const nn::Network& network, const StageGraph& whole, const Request& request,
             const Profile& profile)
      : placement_(request.schedules[0].placement()) {
    const PlanOptions& options = request.options;
    const std::int64_t rows = request.rows[0][0].count;
    const StageCode code =
        generate_code(network, whole, {options.precision, true, options.recompute}).front();
    for (int device = 0; device < std::ssize(profile.data().devices); ++device) {
      std::vector<StageTimes> own(network.nodes.size());
      for (const std::vector<Instruction>& phase : code.phases) {
        for (const Instruction& instruction : phase) {
          StageTimes& node = own[instruction.node];
          (&phase == &code.instructions(Phase::forward)          ? node.forward
           : instruction.pass() == nn::PassKind::weight_gradient ? node.weight_gradient
                                                                 : node.input_gradient) +=
              instruction_seconds(profile.data(), device, network, code, instruction, rows,
                                  options.precision);
        }
      }
      const double each = update_bytes_per_parameter(options.optimizer_states, options.precision) /
                          profile.data().device(device).update_bandwidth;
      std::vector<StageTimes>& sums = before_.emplace_back(1);
      for (const int node : whole.layers) {
        const StageTimes sum = sums.back();
        sums.push_back(
            {sum.forward + own[node].forward, sum.input_gradient + own[node].input_gradient,
             sum.weight_gradient + own[node].weight_gradient,
             sum.update + each * static_cast<double>(stored_parameters(network.nodes[node]))});
      }
    }
    crossing_ = crossing_bytes(
        network, whole,
        static_cast<double>(rows * size_of(core::activation_dtype(options.precision))));
    for (std::size_t stage = 0; stage < placement_.size(); ++stage) {
      links_.push_back(
          profile.link(placement_[stage], placement_[(stage + 1) % placement_.size()]));
    }
  }

  [[nodiscard]] const std::vector<int>& placement() const { return placement_; }

  [[nodiscard]] StageTimes of(int stage, int begin, int end) const {
    const std::vector<StageTimes>& sums = before_[placement_[stage] % before_.size()];
    return {sums[end].forward - sums[begin].forward,
            sums[end].input_gradient - sums[begin].input_gradient,
            sums[end].weight_gradient - sums[begin].weight_gradient,
            sums[end].update - sums[begin].update,
            crossing_[end] / links_[stage].bandwidth,
            links_[stage].latency};
  }

 private:
  std::vector<int> placement_;
  std::vector<std::vector<StageTimes>> before_;  ///< By kind of device: all layers before each one.
  std::vector<double> crossing_;
  std::vector<Link> links_;
};

/// A cut is given by its edges: 0, the first layer of each later stage, and the number of layers.
class CutSearch {
 public:
  CutSearch(const LayerTimes& times, const Schedule& schedule, std::int64_t effort)
      : times_(times), order_(issue_order(schedule)), trials_(effort / std::ssize(order_)) {}

  double rate(const std::vector<int>& edges) {
    const auto [known, fresh] = periods_.try_emplace(edges);
    if (fresh) {
      --trials_;
      std::vector<StageTimes> stages;
      for (int stage = 0; stage + 1 < std::ssize(edges); ++stage) {
        stages.push_back(times_.of(stage, edges[stage], edges[stage + 1]));
      }
      known->second = period(order_, times_.placement(), stages);
    }
    return known->second;
  }

  /// Moves runs of adjacent cuts while that gains: near before far, and short runs before long
  /// ones.
  void improve(std::vector<int> edges) {
    const int cuts = static_cast<int>(edges.size()) - 2;
    double best = rate(edges);
    for (int distance = 1; distance < edges.back() && trials_ > 0; ++distance) {
      const double before = best;
      for (int length = 1; length <= std::min(cuts, 3); ++length) {
        for (int first = 1; first + length <= cuts + 1 && trials_ > 0; ++first) {
          for (const int shift : {-distance, distance}) {
            std::vector<int> moved = edges;
            std::for_each_n(moved.begin() + first, length, [&](int& edge) { edge += shift; });
            std::ranges::sort(moved);  // A cut may pass others.
            if (moved.front() == 0 && moved.back() == edges.back() &&
                std::ranges::adjacent_find(moved) == moved.end() && rate(moved) < best) {
              best = rate(edges = moved);
            }
          }
        }
      }
      distance = best < before ? 0 : distance;
    }
  }

  [[nodiscard]] std::multimap<double, std::vector<int>> best_first() const {
    std::multimap<double, std::vector<int>> sorted;
    for (const auto& [edges, seconds] : periods_) {
      sorted.emplace(seconds, edges);
      if (sorted.size() > kCutsKept) {
        sorted.erase(std::prev(sorted.end()));
      }
    }
    return sorted;
  }

 private:
  const LayerTimes& times_;
  std::vector<Action> order_;
  std::int64_t trials_;
  std::map<std::vector<int>, double> periods_;
};

}  // namespace

std::vector<RankedCut> cuts_by_profile(const nn::Network& network, const Request& request,
                                       const Profile& profile, std::int64_t effort) {
  const StageGraph whole = make_stage_graph(network, {});
  const LayerTimes times(network, whole, request, profile);
  const int layers = static_cast<int>(whole.layers.size());
  const Schedule& schedule = request.schedules[0];
  CutSearch search(times, schedule, effort);
  // The starts balance the stages, each charged with more or less of its transfers.
  for (const double charge : {0.0, 0.5, 2.0, 8.0}) {
    std::vector<int> edges =
        balanced_cuts(layers, schedule.stages, [&](int stage, int begin, int end) {
          const StageTimes own = times.of(stage, begin, end);
          return std::max(own.forward + own.of(ActionKind::backward) + charge * own.occupancy,
                          own.occupancy);
        });
    edges.insert(edges.begin(), 0);
    edges.push_back(layers);
    search.rate(edges);
  }
  for (const auto& [seconds, edges] : search.best_first()) {
    search.improve(edges);
  }
  std::vector<RankedCut> ranked;
  for (const auto& [seconds, edges] : search.best_first()) {
    RankedCut& cut = ranked.emplace_back(RankedCut{.period = seconds});
    for (int stage = 1; stage < schedule.stages; ++stage) {
      cut.split_before.push_back(network.nodes[whole.layers[edges[stage]]].name);
    }
  }
  return ranked;
}

}  // namespace millrace::planning
