#include <algorithm>

#include "plan/predict/profile.hpp"
#include "plan/predict/tuning.hpp"

namespace millrace::planning {
namespace {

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

}  // namespace

std::vector<std::string> cut_by_profile(const nn::Network& network, const Request& request,
                                        const Profile& profile) {
  const PlanOptions& options = request.options;
  const std::vector<int> placement = request.schedules[0].placement();
  const std::int64_t rows = request.rows[0][0].count;
  const StageGraph whole = make_stage_graph(network, {});
  const StageCode code =
      generate_code(network, whole, {options.precision, true, options.recompute}).front();

  // For each kind of device, the time of all layers before each one.
  std::vector<std::vector<double>> before(profile.data().devices.size());
  for (std::size_t device = 0; device < before.size(); ++device) {
    const auto cost = [&](const Instruction& instruction) {
      return instruction_seconds(profile.data(), static_cast<int>(device), network, code,
                                 instruction, rows, options.precision);
    };
    before[device] = cumulative_cost(network, whole, code, cost);
  }
  const std::vector<double> crossing = crossing_bytes(
      network, whole,
      static_cast<double>(rows * size_of(core::activation_dtype(options.precision))));
  const int stages = static_cast<int>(placement.size());
  std::vector<double> bandwidth;
  bandwidth.reserve(stages);
  for (int stage = 0; stage < stages; ++stage) {
    bandwidth.push_back(profile.link(placement[stage], placement[(stage + 1) % stages]).bandwidth);
  }
  const auto cost = [&](int stage, int begin, int end) {
    const std::vector<double>& sums = before[placement[stage] % before.size()];
    return std::max(sums[end] - sums[begin], crossing[end] / bandwidth[stage]);
  };
  std::vector<std::string> names;
  for (const int layer : balanced_cuts(static_cast<int>(whole.layers.size()), stages, cost)) {
    names.push_back(network.nodes[whole.layers[layer]].name);
  }
  return names;
}

}  // namespace millrace::planning
