#include "runtime/weights.hpp"

#include <algorithm>

#include "core/float16.hpp"
#include "nn/state.hpp"
#include "plan/lower/lowering.hpp"

namespace millrace::runtime {
namespace {

enum class StateKind : std::uint8_t { parameters, statistics };

/// Calls visit(stage, name, spec, element offset) for each tensor of that kind.
template <typename Visit>
void for_each_tensor(const planning::Program& program, StateKind kind, Visit visit) {
  const bool parameters = kind == StateKind::parameters;
  for (const int index : program.graph.layers) {
    const nn::Node& node = program.network.nodes[index];
    const planning::NodeLayout& layout = program.nodes[index];
    const auto& specs = parameters ? node.signature().parameters : node.signature().statistics;
    for (std::size_t i = 0; i < specs.size(); ++i) {
      visit(program.graph.stage_of[index], nn::state_name(node, specs[i]), specs[i],
            (parameters ? layout.parameters : layout.statistics)[i]);
    }
  }
}

TensorMap read_tensors(const Resources& resources, StateKind kind, int replica,
                       const FlatBuffer& buffer) {
  const planning::Program& program = resources.program();
  TensorMap tensors;
  std::vector<float> stored;
  for_each_tensor(
      program, kind,
      [&](int stage, const std::string& name, const nn::StateSpec& spec, std::int64_t offset) {
        stored.assign(spec.stored, 0);
        if (const std::int64_t flat = buffer(program.stages[stage]); flat != planning::kNone) {
          resources.read(program.device_of(replica, stage), flat + offset * size_of(DType::float32),
                         std::as_writable_bytes(std::span(stored)));
        }
        tensors[name] = nn::unpack(spec, stored);
      });
  return tensors;
}

template <typename T>
void write_to_replicas(const Resources& resources, int stage, std::int64_t flat,
                       std::int64_t offset, const std::vector<T>& values) {
  for (int replica = resources.local().first_replica; replica < resources.local().end_replica;
       ++replica) {
    resources.write(resources.program().device_of(replica, stage),
                    flat + offset * std::int64_t{sizeof(T)}, std::as_bytes(std::span(values)));
  }
}

void write_tensors(const Resources& resources, StateKind kind, const TensorMap& state) {
  const bool parameters = kind == StateKind::parameters;
  std::vector<float> stored;
  std::vector<std::uint16_t> rounded;
  for_each_tensor(
      resources.program(), kind,
      [&](int stage, const std::string& name, const nn::StateSpec& spec, std::int64_t offset) {
        const planning::StageLayout& layout = resources.program().stages[stage];
        const Tensor values = to_float32(state.at(name).view());
        stored.assign(spec.stored, 0);
        nn::pack(spec, values.values<float>(), stored);
        write_to_replicas(resources, stage, parameters ? layout.weights : layout.statistics, offset,
                          stored);
        if (parameters && layout.rounded_weights != planning::kNone) {
          rounded.resize(stored.size());
          std::transform(stored.begin(), stored.end(), rounded.begin(), core::to_bfloat16);
          write_to_replicas(resources, stage, layout.rounded_weights, offset, rounded);
        }
      });
}

/// Calls visit(device, the stage's layout, share) for each share that this process updates.
template <typename Visit>
void for_each_own_share(const Resources& resources, int stage, Visit visit) {
  const planning::StageLayout& layout = resources.program().stages[stage];
  for (int replica = resources.local().first_replica; replica < resources.local().end_replica;
       ++replica) {
    for (const planning::Share& share : layout.shares[replica]) {
      visit(resources.program().device_of(replica, stage), layout, share);
    }
  }
}

void clear_all_gradients(const Resources& resources) {
  const planning::Program& program = resources.program();
  for (int replica = resources.local().first_replica; replica < resources.local().end_replica;
       ++replica) {
    for (int stage = 0; stage < program.graph.stages(); ++stage) {
      const planning::StageLayout& layout = program.stages[stage];
      resources.zero(program.device_of(replica, stage), layout.gradients,
                     layout.buckets.empty() ? 0 : layout.parameters * size_of(DType::float32));
    }
  }
}

}  // namespace

TensorMap read_parameters(const Resources& resources, int replica, const FlatBuffer& buffer) {
  return read_tensors(resources, StateKind::parameters, replica, buffer);
}

TensorMap read_statistics(const Resources& resources) {
  return read_tensors(resources, StateKind::statistics, resources.local().first_replica,
                      &planning::StageLayout::statistics);
}

void write_weights(const Resources& resources, const TensorMap& state) {
  write_tensors(resources, StateKind::parameters, state);
  write_tensors(resources, StateKind::statistics, state);
}

// Shares travel in the gradients' buffers, which are idle between steps and have the collectives
// to gather them. So no device needs room for a whole moment.
TensorMap read_moment(const Resources& resources, int moment) {
  const planning::Program& program = resources.program();
  const auto read = [&](const FlatBuffer& buffer) {
    return resources.local().first_replica == 0 ? read_parameters(resources, 0, buffer)
                                                : TensorMap();
  };
  if (!program.sharded()) {
    return read([&](const planning::StageLayout& layout) { return layout.moments.at(moment); });
  }
  for (int stage = 0; stage < program.graph.stages(); ++stage) {
    for_each_own_share(resources, stage, [&](int device, const auto& layout, const auto& share) {
      resources.compute_stream(device).copy(
          resources.device(device), resources.at<float>(device, layout.gradients) + share.begin,
          resources.device(device),
          resources.at<float>(device, layout.moments.at(moment)) + share.first_moment,
          (share.end - share.begin) * size_of(DType::float32));
    });
  }
  resources.synchronize();
  gather_gradient_shares(resources);
  TensorMap whole;
  try {
    whole = read(&planning::StageLayout::gradients);
  } catch (const std::bad_alloc&) {
    clear_all_gradients(resources);  // The caller may train on.
    throw;
  }
  clear_all_gradients(resources);
  return whole;
}

void write_moment(const Resources& resources, int moment, const TensorMap& values) {
  const planning::Program& program = resources.program();
  std::vector<std::vector<float>> flat;
  for (const planning::StageLayout& layout : program.stages) {
    flat.emplace_back(layout.parameters);
  }
  for_each_tensor(
      program, StateKind::parameters,
      [&](int stage, const std::string& name, const nn::StateSpec& spec, std::int64_t offset) {
        nn::pack(spec, values.at(name).values<float>(), std::span(flat[stage]).subspan(offset));
      });
  for (int stage = 0; stage < program.graph.stages(); ++stage) {
    for_each_own_share(resources, stage, [&](int device, const auto& layout, const auto& share) {
      resources.write(
          device, layout.moments.at(moment) + share.first_moment * size_of(DType::float32),
          std::as_bytes(std::span(flat[stage]).subspan(share.begin, share.end - share.begin)));
    });
  }
}

void write_slices(const Resources& resources, const std::map<std::string, int>& cohorts) {
  const planning::Program& program = resources.program();
  for (int stage = 0; !program.options.inference_only && stage < program.graph.stages(); ++stage) {
    for (int replica = resources.local().first_replica; replica < resources.local().end_replica;
         ++replica) {
      const std::vector<core::ParameterSlice> slices =
          planning::slice_table(program, stage, replica, cohorts);
      resources.write(program.device_of(replica, stage), program.stages[stage].slices,
                      std::as_bytes(std::span(slices)));
    }
  }
}

void clear_duplicate_gradients(const Resources& resources) {
  const planning::Program& program = resources.program();
  const int first = std::max(resources.local().first_replica, program.sharded() ? 0 : 1);
  for (int replica = first; replica < resources.local().end_replica; ++replica) {
    for (int stage = 0; stage < program.graph.stages(); ++stage) {
      const planning::StageLayout& layout = program.stages[stage];
      std::int64_t end = layout.parameters;
      const auto clear_down_to = [&](std::int64_t begin) {
        const std::int64_t element = size_of(DType::float32);
        resources.zero(program.device_of(replica, stage), layout.gradients + begin * element,
                       (end - begin) * element);
      };
      for (std::size_t i = 0; program.sharded() && i < layout.buckets.size(); ++i) {
        clear_down_to(layout.shares[replica][i].end);
        end = layout.shares[replica][i].begin;
      }
      clear_down_to(0);
    }
  }
}

void gather_gradient_shares(const Resources& resources) {
  const planning::Program& program = resources.program();
  if (program.sharded()) {
    resources.rely_on_peers();
  }
  for (int stage = 0; program.sharded() && stage < program.graph.stages(); ++stage) {
    for (const planning::Bucket& bucket : program.stages[stage].buckets) {
      std::vector<core::Collective::Part> parts;
      for (int replica = resources.local().first_replica; replica < resources.local().end_replica;
           ++replica) {
        const int device = program.device_of(replica, stage);
        parts.push_back(
            {&resources.stream(planning::stream_of(device, planning::Lane::communication)),
             resources.at<float>(device, program.stages[stage].gradients) + bucket.begin});
      }
      resources.collective(stage).run(core::Exchange::all_gather, parts, bucket.end - bucket.begin);
    }
  }
  resources.synchronize();
}

}  // namespace millrace::runtime
