#include <millrace/measure.hpp>

#include "plan/predict/profile.hpp"

namespace millrace {
namespace {

/// The rate of a large matrix product.
double peak_flops(const Devices& device, Precision precision) {
  const std::int64_t side = device.info(0).threads > 0 ? 768 : 4096;
  Model model;
  model.mse(model.linear("product", model.input("x", {side}), {side, false}),
            model.target("y", {side}));
  const Profile profile = Profile::measure(model, device, {.rows = {side}, .precision = precision});
  const double seconds =
      std::ranges::max(profile.data().devices[0].layers.at(side))[0];  // The slowest forward pass.
  return 2 * static_cast<double>(side * side * side) / std::max(seconds, 1e-12);
}

}  // namespace

std::vector<LayerTime> layer_times(const Plan& plan, const Profile& profile,
                                   const Devices& devices) {
  const planning::Program& program = plan.program();
  const Precision precision = program.options.precision;
  const planning::ProfileData& data = profile.data();
  planning::require_profile_fits(profile, program.network, precision);
  const double peak = data.roofline ? data.roofline->flops[static_cast<int>(precision)]
                                    : peak_flops(devices.slice(0, 1), precision);
  std::vector<LayerTime> times;
  for (int stage = 0; stage < std::ssize(program.training); ++stage) {
    const planning::StageCode& code = program.training[stage];
    const int device = program.stages[stage].device;
    for (const std::vector<planning::Instruction>& phase : code.phases) {
      for (const planning::Instruction& instruction : phase) {
        const Activity pass =
            &phase == &code.instructions(planning::Phase::forward) ? Activity::forward
            : instruction.pass() == nn::PassKind::weight_gradient  ? Activity::weight_gradient
                                                                   : Activity::input_gradient;
        const std::int64_t rows = program.largest_rows();
        const planning::Work work =
            planning::instruction_work(program.network, code, instruction, rows, precision);
        const double seconds = planning::instruction_seconds(data, device, program.network, code,
                                                             instruction, rows, precision);
        if (seconds > 0) {
          times.push_back({program.network.nodes[instruction.node].name, stage, pass, seconds,
                           work.flops / seconds / peak,
                           work.bytes / seconds / data.device(device).memory_bandwidth});
        }
      }
    }
  }
  return times;
}

}  // namespace millrace
