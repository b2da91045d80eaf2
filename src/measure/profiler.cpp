// Times layers where they run: in whole passes over the model, with an event between instructions,
// and on all devices at once. So caches are as cold, and memory is as contended, as in training.

#include <chrono>
#include <cstring>
#include <map>
#include <numeric>
#include <set>

#include <millrace/profile.hpp>

#include "core/random.hpp"
#include "nn/optimizer.hpp"
#include "plan/predict/profile.hpp"
#include "support/statistics.hpp"
#include "support/text.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {
namespace {

using planning::Command;
using planning::Phase;
using planning::SegmentKind;

/// Quick passes repeat until they have taken this long, up to this often.
constexpr double kEnoughSeconds = 1;
constexpr int kMostRepeats = 15;

TensorMap noise_batch(const Model& model, std::int64_t rows) {
  TensorMap batch;
  for (const Field& field : model.fields()) {
    Shape shape = field.shape;
    shape.insert(shape.begin(), rows);
    Tensor& tensor = batch[field.name] = Tensor(field.dtype, shape);
    std::uint64_t counter = 0;
    if (field.dtype == DType::float32) {
      for (float& value : tensor.values<float>()) {
        value = core::random_uniform(0, counter++);
      }
    } else if (field.dtype == DType::uint8) {
      for (std::uint8_t& value : tensor.values<std::uint8_t>()) {
        value = static_cast<std::uint8_t>(core::random_bits(0, counter++));
      }
    }
  }
  return batch;
}

/// The whole model on one device, in memory of its own, so no trainer sees a trace of it.
class Probe {
 public:
  Probe(const Plan& plan, const Devices& device, const Optimizer& optimizer, const Batch& batch)
      : trainer_(plan, device, optimizer, {.graphs = false}),
        program_(plan.program()),
        stream_(trainer_.impl().resources.compute_stream(0)),
        eager_(trainer_.impl().resources, nn::kind_of(optimizer), state_count(optimizer)) {
    // A real step leaves valid inputs and optimizer settings behind, and touches all the memory.
    trainer_.forward_backward(batch, Accumulate::last);
    trainer_.update();
  }

  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;
  ~Probe() { trainer_.impl().resources.quiesce(); }

  /// Readies passes over as many rows as the plan's or fewer, in the same buffers.
  void add_size(std::int64_t rows) {
    trainer_.impl().executor.synchronize();
    Series& series = series_[rows];
    for (const Phase phase : {Phase::forward, Phase::backward}) {
      for (int index = 0; index < std::ssize(program_.training[0].instructions(phase)); ++index) {
        series.commands.push_back({.stage = 0,
                                   .rows = {0, rows},
                                   .phase = phase,
                                   .first_instruction = index,
                                   .end_instruction = index + 1});
        trainer_.impl().resources.prepare(kTraining, series.commands.back());
      }
    }
    series.samples.resize(series.commands.size());
    const auto enqueue_all = [&] {
      for (const Command& command : series.commands) {
        eager_.enqueue(kTraining, command);
      }
    };
    const core::Traits traits = trainer_.impl().resources.device(0).traits();
    if (traits.needs_warm_up) {
      enqueue_all();
    }
    const auto fits_graph = [&](const Command& command) {
      return eager_.can_capture(kTraining, command);
    };
    if (traits.graphs && std::all_of(series.commands.begin(), series.commands.end(), fits_graph)) {
      series.graph = stream_.capture(enqueue_all);
    }
  }

  /// As a graph the pass has no events in it, which gives its true total. It also keeps the device
  /// busy while the host enqueues the instructions one by one.
  void enqueue_pass(std::int64_t rows) {
    const Series& series = series_.at(rows);
    mark(0);
    if (series.graph) {
      const auto before = std::chrono::steady_clock::now();
      stream_.launch(*series.graph);
      launches_.push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - before).count());
    }
    mark(1);
    for (std::size_t index = 0; index < series.commands.size(); ++index) {
      eager_.enqueue(kTraining, series.commands[index]);
      mark(index + 2);
    }
  }

  double collect_pass(std::int64_t rows) {
    Series& series = series_.at(rows);
    stream_.synchronize();
    for (std::size_t index = 0; index < series.commands.size(); ++index) {
      series.samples[index].push_back(between(index + 1, index + 2));
    }
    series.totals.push_back(series.graph ? between(0, 1) : between(1, series.commands.size() + 1));
    return series.totals.back();
  }

  /// Each instruction's median, scaled so that they add up to the median pass.
  [[nodiscard]] std::vector<planning::PassSeconds> layer_seconds(std::int64_t rows) const {
    const Series& series = series_.at(rows);
    std::vector<double> medians;
    std::transform(series.samples.begin(), series.samples.end(), std::back_inserter(medians),
                   support::median);
    const double sum = std::accumulate(medians.begin(), medians.end(), 0.0);
    const double scale = sum > 0 ? support::median(series.totals) / sum : 0;
    std::vector<planning::PassSeconds> seconds(program_.network.nodes.size());
    for (std::size_t index = 0; index < series.commands.size(); ++index) {
      const planning::Instruction& instruction =
          program_.instructions(kTraining, series.commands[index])[0];
      if (instruction.kind == planning::InstructionKind::sum) {
        continue;
      }
      // A cut may part two fused nodes, so they share the time by the sizes of their outputs.
      const auto size = [&](int node) {
        return node == planning::kNone
                   ? 0
                   : static_cast<double>(element_count(program_.network.nodes[node].shape()));
      };
      for (const int node : {instruction.node, instruction.inner}) {
        if (node != planning::kNone) {
          seconds[node][static_cast<std::size_t>(instruction.pass())] =
              scale * medians[index] * size(node) /
              (size(instruction.node) + size(instruction.inner));
        }
      }
    }
    return seconds;
  }

  /// The factor by which a whole pass was furthest from the median one.
  [[nodiscard]] double uncertainty(std::int64_t rows) const {
    const std::vector<double>& totals = series_.at(rows).totals;
    const auto [least, most] = std::ranges::minmax(totals);
    const double median = support::median(totals);
    return least > 0 ? std::max(most / median, median / least) : 1;
  }

  void enqueue_updates() {
    for (std::size_t repeat = 0; repeat <= kUpdates; ++repeat) {
      eager_.enqueue(SegmentKind::update, {.kind = planning::CommandKind::update, .stage = 0});
      mark(repeat);
    }
  }

  [[nodiscard]] double update_bandwidth() {
    stream_.synchronize();
    return kUpdates * static_cast<double>(program_.stages[0].parameters) *
           planning::update_bytes_per_parameter(program_.options.optimizer_states,
                                                program_.options.precision) /
           std::max(between(0, kUpdates), 1e-9);
  }

  /// Where there are no graphs, a launch is a push on a queue, and is taken to be free.
  [[nodiscard]] double launch_seconds() const {
    return launches_.empty() ? 0 : support::median(launches_);
  }

 private:
  static constexpr SegmentKind kTraining = SegmentKind::forward_backward;
  static constexpr std::size_t kUpdates = 3;

  /// The passes over one number of rows.
  struct Series {
    std::vector<Command> commands;  ///< One for each instruction.
    std::unique_ptr<core::Graph> graph;
    std::vector<std::vector<double>> samples;  ///< By command.
    std::vector<double> totals;
  };

  void mark(std::size_t index) {
    while (events_.size() <= index) {
      events_.push_back(trainer_.impl().resources.device(0).create_event(core::EventKind::timing));
    }
    stream_.record(*events_[index]);
  }

  double between(std::size_t first, std::size_t second) {
    return events_[second]->seconds_since(*events_[first]);
  }

  Trainer trainer_;
  const planning::Program& program_;
  core::Stream& stream_;
  runtime::EagerLauncher eager_;
  std::map<std::int64_t, Series> series_;
  std::vector<std::unique_ptr<core::Event>> events_;
  std::vector<double> launches_;
};

/// By entry of the device list. Entries that share a device share a probe.
using Probes = std::vector<std::shared_ptr<Probe>>;

/// The sizes take turns, so that a machine whose speed drifts does not favour one of them.
void time_passes(const std::set<Probe*>& probes, const std::set<std::int64_t>& sizes, int repeats) {
  std::map<std::int64_t, double> spent;
  for (Probe* probe : probes) {
    for (const std::int64_t rows : sizes) {
      probe->add_size(rows);
    }
  }
  for (int repeat = 0; repeat < std::max(repeats, kMostRepeats); ++repeat) {
    for (const std::int64_t rows : sizes) {
      if (repeat >= repeats && spent[rows] >= kEnoughSeconds) {
        continue;
      }
      for (Probe* probe : probes) {
        probe->enqueue_pass(rows);
      }
      for (Probe* probe : probes) {
        spent[rows] += probe->collect_pass(rows) / static_cast<double>(probes.size());
      }
    }
  }
}

void time_layers(const Model& model, const Devices& devices, const ProfileOptions& options,
                 planning::ProfileData& data) {
  const std::set<std::int64_t> sizes(options.rows.begin(), options.rows.end());
  const auto plan_for = [&](std::int64_t rows) {
    return plan(model, {.batch = rows,
                        .precision = options.precision,
                        .optimizer_states = state_count(options.optimizer)});
  };
  static_cast<void>(plan_for(*sizes.begin()));  // Refuses a size that is too small.
  const Plan largest = plan_for(*sizes.rbegin());
  data.layers = planning::layer_identities(largest.program().network);
  const TensorMap batch = noise_batch(model, *sizes.rbegin());
  Optimizer standing_still = options.optimizer;
  std::visit([](auto& settings) { settings.lr = 0; }, standing_still);

  Probes probes;
  std::set<Probe*> distinct;
  const auto& entries = devices.entries();
  for (int entry = 0; entry < devices.size(); ++entry) {
    const auto first = std::find(entries.begin(), entries.end(), entries[entry]) - entries.begin();
    probes.push_back(first < entry ? probes[first]
                                   : std::make_shared<Probe>(largest, devices.slice(entry, 1),
                                                             standing_still, views_of(batch)));
    distinct.insert(probes.back().get());
  }
  time_passes(distinct, sizes, options.repeats);
  std::vector<double> uncertainties;
  for (const std::int64_t rows : sizes) {
    for (int entry = 0; entry < devices.size(); ++entry) {
      data.devices[entry].layers[rows] = probes[entry]->layer_seconds(rows);
      uncertainties.push_back(probes[entry]->uncertainty(rows));
    }
  }
  data.uncertainty = support::median(uncertainties);
  for (Probe* probe : distinct) {
    probe->enqueue_updates();
  }
  for (int entry = 0; entry < devices.size(); ++entry) {
    data.devices[entry].update_bandwidth = probes[entry]->update_bandwidth();
    data.devices[entry].launch = probes[entry]->launch_seconds();
  }
}

/// CPU devices with as many threads take turns on the same cores, so what differs between their
/// times is chance, and a cut must not follow it.
void pool_equal_devices(const Devices& devices, planning::ProfileData& data) {
  if (!devices.entries()[0]->traits().host_memory) {
    return;
  }
  const std::vector<planning::DeviceProfile> own = data.devices;
  for (int entry = 0; entry < devices.size(); ++entry) {
    int count = 1;
    for (int other = 0; other < devices.size(); ++other) {
      if (other == entry || devices.info(other).threads != devices.info(entry).threads) {
        continue;
      }
      ++count;
      for (auto& [rows, layers] : data.devices[entry].layers) {
        for (std::size_t node = 0; node < layers.size(); ++node) {
          for (std::size_t pass = 0; pass < layers[node].size(); ++pass) {
            layers[node][pass] +=
                (own[other].layers.at(rows)[node][pass] - layers[node][pass]) / count;
          }
        }
      }
    }
  }
}

void time_links(const Devices& devices, planning::ProfileData& data) {
  for (int entry = 0; entry < devices.size(); ++entry) {
    planning::DeviceProfile& device = data.devices[entry];
    device.description = devices.info(entry).description;
    if (const auto& entries = devices.entries(); !entries[entry]->traits().host_memory) {
      device.plannable_bytes = planning::plannable_bytes(devices.info(entry).total_bytes) /
                               std::count(entries.begin(), entries.end(), entries[entry]);
    }
    device.upload = measure_link(devices, kHostDevice, entry);
    device.download = measure_link(devices, entry, kHostDevice);
    device.local = measure_link(devices, entry, entry);
    device.memory_bandwidth = 2 * device.local.bandwidth;
    if (entry + 1 < devices.size()) {
      device.forward = measure_link(devices, entry, entry + 1);
      device.backward = measure_link(devices, entry + 1, entry);
    } else {
      device.forward = entry == 0 ? device.upload : data.devices[entry - 1].forward;
      device.backward = entry == 0 ? device.upload : data.devices[entry - 1].backward;
    }
  }
}

}  // namespace

Profile Profile::measure(const Model& model, const Devices& devices,
                         const ProfileOptions& options) {
  if (options.rows.empty() || options.repeats < 1 || devices.size() == 0) {
    support::fail(
        "a profile was asked for with {} sizes, {} repeats and {} devices; give 1 or more of each",
        options.rows.size(), options.repeats, devices.size());
  }
  auto data = std::make_shared<planning::ProfileData>();
  data->source = fmt::format("a profile measured on {}", devices.info(0).description);
  data->precision = options.precision;
  data->devices.resize(devices.size());
  time_layers(model, devices, options, *data);
  pool_equal_devices(devices, *data);
  time_links(devices, *data);
  return Profile(data);
}

}  // namespace millrace
