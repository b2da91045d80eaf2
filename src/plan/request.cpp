#include "plan/request.hpp"

#include <algorithm>

#include "nn/frozen_statistics.hpp"
#include "plan/schedule/built_in.hpp"
#include "plan/schedule/check.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

constexpr std::int64_t kMaxReplicas = 4096;
constexpr std::int64_t kMaxBatch = std::int64_t{1} << 30;

void check_options(const PlanOptions& options) {
  require_between("the number of stages", options.stages, 0, kMaxDevicesPerReplica);
  require_between("the number of cuts", std::ssize(options.split_before), 0, kMaxStages - 1);
  require_between("the number of chunks", options.chunks, 0, kMaxStages);
  require_between("the number of replicas", options.replicas, 1, kMaxReplicas);
  require_between("the number of processes in a replica", options.processes_per_replica, 1,
                  kMaxDevicesPerReplica);
  require_between("the batch", options.batch, 1, kMaxBatch);
  require_between("the number of micro-batches", options.micro_batches, 0, kMaxVisits);
  require_between("the micro-batch size", options.micro_batch_size, 0, kMaxBatch);
  require_between("the number of norm rows", options.norm_rows, 0, kMaxBatch);
  require_between("the number of optimizer states", options.optimizer_states, 0, 2);
  require_between("the bucket size", options.bucket_bytes, 1, std::int64_t{1} << 50);
  if (options.micro_batches > 0 && options.micro_batch_size > 0) {
    support::fail("both a number and a size of micro-batches were given; give one of them");
  }
}

const nn::Node& neediest_layer(const nn::Network& network) {
  const std::vector<int> layers = network.indices(nn::NodeKind::layer);
  return network.nodes[*std::max_element(layers.begin(), layers.end(), [&](int a, int b) {
    return network.nodes[a].signature().fewest_rows < network.nodes[b].signature().fewest_rows;
  })];
}

/// Fills in the devices and the chunks of a built-in schedule, and returns the number of stages.
int resolve_stages(PlanOptions& options) {
  options.chunks = chunks_of(options.schedule, options.chunks);
  const int cuts = static_cast<int>(options.split_before.size());
  if (options.stages == 0) {
    options.stages = (cuts + options.chunks) / options.chunks;
    require_between("the number of devices that the cuts make", options.stages, 1,
                    kMaxDevicesPerReplica);
  }
  const int stages = options.stages * options.chunks;
  if (stages > kMaxStages) {
    support::fail("{} devices with {} chunks each pass the limit of {} stages; use fewer chunks",
                  options.stages, options.chunks, kMaxStages);
  }
  if (cuts == 0 || cuts + 1 == stages) {
    return stages;
  }
  if (options.chunks == 1) {
    support::fail("{} cuts make {} stages, but {} were asked for; give only one of the two", cuts,
                  cuts + 1, stages);
  }
  support::fail(
      "{} cuts make {} stages, but '{}' with {} chunks on each of {} devices has {}; name all {} "
      "cuts between the chunks, or none",
      cuts, cuts + 1, options.schedule, options.chunks, options.stages, stages, stages - 1);
}

/// Fills in what a custom schedule fixes, and returns the number of stages.
int adopt_schedule(PlanOptions& options) {
  const Schedule& schedule = *options.custom_schedule;
  require_valid(schedule);
  const auto adopt = [](const char* what, int& option, int fixed) {
    if (option != 0 && option != fixed) {
      support::fail("the schedule fixes {} at {}, but {} was asked for; leave that option out",
                    what, fixed, option);
    }
    option = fixed;
  };
  adopt("'stages', the devices per replica,", options.stages,
        static_cast<int>(schedule.devices.size()));
  if (options.micro_batch_size == 0) {
    adopt("the number of micro-batches", options.micro_batches, schedule.micro_batches);
  }
  std::vector<int> chunks(schedule.devices.size(), 0);
  for (const int device : schedule.placement()) {
    ++chunks[device];
  }
  if (std::count(chunks.begin(), chunks.end(), chunks[0]) == std::ssize(chunks)) {
    adopt("the number of chunks", options.chunks, chunks[0]);
  } else if (options.chunks != 0) {
    support::fail("the schedule's devices hold unequal numbers of chunks; leave that option out");
  }
  if (!options.split_before.empty() && std::ssize(options.split_before) != schedule.stages - 1) {
    support::fail("{} cuts make {} stages, but the schedule has {}; name {} cuts, or none",
                  options.split_before.size(), options.split_before.size() + 1, schedule.stages,
                  schedule.stages - 1);
  }
  if (options.batch / options.replicas < schedule.micro_batches) {
    support::fail("a batch of {} rows cannot fill the schedule's {} micro-batches; use at least {}",
                  options.batch, schedule.micro_batches,
                  std::int64_t{schedule.micro_batches} * options.replicas);
  }
  return schedule.stages;
}

void resolve_micro_batches(PlanOptions& options, const nn::Network& network, int stages) {
  const std::int64_t allowed = kMaxVisits / stages / options.replicas;
  if (options.micro_batches == 0 && options.micro_batch_size == 0) {
    const std::int64_t most = most_micro_batches(network, options);
    const int wanted = options.stages == 1 ? 1 : kDefaultMicroBatchesPerDevice * options.stages;
    options.micro_batches =
        static_cast<int>(std::clamp<std::int64_t>(std::min(most, allowed), 1, wanted));
  }
  const std::int64_t share = (options.batch + options.replicas - 1) / options.replicas;
  const std::int64_t count =
      options.micro_batches > 0 ? options.micro_batches
                                : (share + options.micro_batch_size - 1) / options.micro_batch_size;
  if (count > allowed) {
    support::fail(
        "{} micro-batches on {} stages of {} replicas pass the limit of {} for their product; use "
        "fewer, larger micro-batches",
        count, stages, options.replicas, kMaxVisits);
  }
}

Schedule schedule_for(const PlanOptions& options, int micro_batches) {
  if (!options.custom_schedule) {
    return make_schedule(options.schedule, options.stages, micro_batches, options.chunks);
  }
  if (micro_batches != options.custom_schedule->micro_batches) {
    support::fail(
        "a micro-batch size of {} makes {} micro-batches, but the schedule has {}; leave the size "
        "out",
        options.micro_batch_size, micro_batches, options.custom_schedule->micro_batches);
  }
  return *options.custom_schedule;
}

void require_trainable(const nn::Network& network, const Request& request) {
  const std::vector<nn::Node>& nodes = network.nodes;
  if (std::none_of(nodes.begin(), nodes.end(),
                   [](const nn::Node& n) { return n.needs_gradient; })) {
    support::fail(
        "no loss depends on a parameter that is not frozen, so there is nothing to train; add one "
        "with Model::cross_entropy or Model::mse, freeze less, or plan with inference_only");
  }
  const nn::Node& layer = neediest_layer(network);
  if (shortest_run(request.rows) < layer.signature().fewest_rows) {
    support::fail(
        "batch norm '{}' would see one value per channel in a {} of one row; use {}, a larger "
        "batch or larger images",
        layer.name, request.options.norm_rows > 0 ? "run" : "micro-batch",
        request.options.norm_rows > 0 ? "other norm rows" : "fewer micro-batches");
  }
}

}  // namespace

nn::Network network_for(const Model& model, const PlanOptions& options) {
  return nn::fuse(nn::freeze_statistics(model.network(), options.frozen_statistics),
                  options.precision, options.parameter_groups, options.inference_only);
}

bool uses_batch_statistics(const nn::Network& network) {
  return std::ranges::any_of(network.nodes, &nn::Node::takes_statistics);
}

std::int64_t row_floor(const nn::Network& network, const PlanOptions& options) {
  return uses_batch_statistics(network) && !options.inference_only
             ? std::clamp<std::int64_t>(options.batch, 1,
                                        options.norm_rows > 0 ? options.norm_rows : kBatchNormRows)
             : 1;
}

std::int64_t most_micro_batches(const nn::Network& network, const PlanOptions& options) {
  const std::int64_t rows =
      std::max(row_floor(network, options), neediest_layer(network).signature().fewest_rows);
  return std::max<std::int64_t>(1, options.batch / std::max(options.replicas, 1) / rows);
}

void require_between(const char* what, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least || value > most) {
    support::fail("{} is {}; use a value from {} to {}", what, value, least, most);
  }
}

Request resolve_request(const nn::Network& network, const PlanOptions& options) {
  check_options(options);
  Request request{.options = options};
  PlanOptions& resolved = request.options;
  const int stages = options.custom_schedule ? adopt_schedule(resolved) : resolve_stages(resolved);
  if (resolved.stages % resolved.processes_per_replica != 0) {
    support::fail("{0} processes cannot divide a replica's {1}; plan for a multiple of {0} stages",
                  resolved.processes_per_replica, support::counted(resolved.stages, "device"));
  }
  resolve_micro_batches(resolved, network, stages);
  request.rows = divide_rows(resolved, uses_batch_statistics(network) && !options.inference_only);
  if (!options.inference_only) {
    require_trainable(network, request);
  }
  for (const std::vector<Rows>& replica : request.rows) {
    request.schedules.push_back(schedule_for(resolved, static_cast<int>(replica.size())));
  }
  return request;
}

}  // namespace millrace::planning
