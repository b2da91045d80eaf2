// Whole training steps of ResNet-50 with Adam, through the public API.

#include <cmath>

#include <millrace/data.hpp>
#include <millrace/models.hpp>
#include <millrace/trainer.hpp>

#include "bench/families.hpp"
#include "plan/program.hpp"
#include "support/text.hpp"

namespace millrace::bench {
namespace {

/// Small enough for a first step to lower the loss of its own batch.
constexpr Adam kOptimizer{.lr = 1e-5};
constexpr std::int64_t kPipelineMicroBatches = 8;

struct StepLayout {
  std::string name;
  int stages = 1;
  int replicas = 1;
  std::string schedule = "1f1b";
  bool graphs = true;
  bool branch = true;  ///< Weight gradients may run beside the rest, and are added together.
};

/// The second loss shows the first step's gradients and update.
struct FirstLosses {
  double first = 0;
  double second = 0;
};

FirstLosses two_steps(Trainer& trainer, const Batch& batch) {
  return {trainer.step(batch).loss(), trainer.step(batch).loss()};
}

void check_losses(const FirstLosses& found, const FirstLosses& plain, int replicas) {
  // Replicas add their gradients in another order. Nothing else may change a bit.
  const double slack = replicas > 1 ? (plain.first - plain.second) / 10 : 0;
  if (!(found.second < found.first) || std::abs(found.first - plain.first) > slack ||
      std::abs(found.second - plain.second) > slack) {
    support::fail<DeviceError>(
        "the result is wrong: the losses are {} and {}; they should fall, as {} and {} on one "
        "device",
        found.first, found.second, plain.first, plain.second);
  }
}

Measurement measure_steps(Target& target, const Devices& devices, const StepLayout& layout) {
  const double ceiling = target.large_gemm().rate() * devices.size();
  const std::int64_t rows = target.rows() * layout.replicas;
  const int side = target.tiny() ? 8 : target.image_size();
  const std::int64_t classes = target.choose(8, 1000, 1000);
  const auto data = synthetic_dataset({.rows = rows, .image_size = side, .classes = classes});
  Loader loader(data, {.batch = rows, .devices = devices});
  const Batch batch = loader.next();
  const Model model =
      models::by_name(target.tiny() ? "cnn" : "resnet50",
                      {.image_size = side, .classes = classes, .input = data->input_options()});
  const auto parts =
      static_cast<int>(layout.stages > 1 ? std::min(kPipelineMicroBatches, rows) : 1);
  const PlanOptions options{.stages = layout.stages,
                            .replicas = layout.replicas,
                            .batch = rows,
                            .micro_batches = parts,
                            .schedule = layout.schedule,
                            .precision = target.precision(),
                            .norm_rows = layout.replicas > 1 ? target.rows() : 0};

  // The same micro-batches by another program: on one device, in turn, recomputed, without graphs.
  const FirstLosses plain = [&] {
    Trainer alone(plan(model, {.batch = rows,
                               .micro_batches = parts * layout.replicas,
                               .schedule = "sequential",
                               .recompute = true,
                               .precision = target.precision()}),
                  devices.slice(0, 1), kOptimizer, {.graphs = false});
    return two_steps(alone, batch);
  }();
  const auto steps = static_cast<int>(target.choose(1, 3, 20));
  const auto program = std::make_shared<planning::Program>(plan(model, options).program());
  program->branch_bytes = layout.branch ? program->branch_bytes : 0;
  Trainer trainer(Plan(program), devices, kOptimizer,
                  {.graphs = layout.graphs, .traced_steps = steps});
  check_losses(two_steps(trainer, batch), plain, layout.replicas);

  for (int step = 0; step <= steps; ++step) {  // The first finds the devices idle, and is left out.
    trainer.step(batch);
  }
  Measurement measured{.unit = Unit::flops, .ceiling = ceiling};
  for (const Timeline& step : trainer.timelines()) {
    measured.seconds.push_back(step.step_seconds);
  }
  for (const StageInfo& stage : trainer.plan().stages()) {
    measured.amount += stage.flops_per_row * static_cast<double>(rows);
  }
  measured.more["rows/s"] = measured.rate() / measured.amount * static_cast<double>(rows);
  return measured;
}

}  // namespace

void add_steps(Target& target, const Devices& devices) {
  std::vector<StepLayout> layouts{{"one_device"}};
  if (target.device().traits().graphs) {
    layouts.push_back({.name = "one_device_no_graphs", .graphs = false});
    layouts.push_back({.name = "one_device_no_branch", .branch = false});
  }
  // Another model of device would give other bits, and has another ceiling.
  if (devices.size() > 1 && devices.info(1).description == devices.info(0).description) {
    layouts.push_back({.name = "two_stages_1f1b", .stages = 2});
    layouts.push_back({.name = "two_stages_zb-h1", .stages = 2, .schedule = "zb-h1"});
    layouts.push_back({.name = "two_replicas", .replicas = 2});
  }
  for (const StepLayout& layout : layouts) {
    target.add("step", layout.name,
               [&target, layout, used = devices.slice(0, layout.stages * layout.replicas)] {
                 return measure_steps(target, used, layout);
               });
  }
}

}  // namespace millrace::bench
