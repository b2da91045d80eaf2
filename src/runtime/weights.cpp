#include "runtime/weights.hpp"

#include <algorithm>
#include <cstring>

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

TensorMap read_tensors(const Resources& resources, StateKind kind, const FlatBuffer& buffer) {
  const planning::Program& program = resources.program();
  TensorMap tensors;
  std::vector<float> stored;
  for_each_tensor(
      program, kind,
      [&](int stage, const std::string& name, const nn::StateSpec& spec, std::int64_t offset) {
        const int device = program.device_of(resources.local().first_replica, stage);
        if (!resources.local().owns(device)) {
          return;
        }
        stored.assign(spec.stored, 0);
        if (const std::int64_t flat = buffer(program.stages[stage]); flat != planning::kNone) {
          resources.read(device, flat + offset * size_of(DType::float32),
                         std::as_writable_bytes(std::span(stored)));
        }
        tensors[name] = nn::unpack(spec, stored);
      });
  return tensors;
}

bool holds(const Resources& resources, int stage) {
  return resources.local().owns(
      resources.program().device_of(resources.local().first_replica, stage));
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
        if (!holds(resources, stage)) {
          return;
        }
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

void clear_all_gradients(const Resources& resources) {
  for (const LocalPart::Stage& own : resources.local().stages) {
    const planning::StageLayout& layout = resources.program().stages[own.stage];
    resources.zero(own.device, layout.gradients,
                   layout.buckets.empty() ? 0 : layout.parameters * size_of(DType::float32));
  }
}

}  // namespace

TensorMap read_parameters(const Resources& resources, const FlatBuffer& buffer) {
  return read_tensors(resources, StateKind::parameters, buffer);
}

TensorMap read_statistics(const Resources& resources) {
  return read_tensors(resources, StateKind::statistics, &planning::StageLayout::statistics);
}

// Each process sends the bytes of its tensors in the model's order. A set of tensors has all the
// statistics or none, so one that has none simply ends early.
TensorMap collect_stages(const Resources& resources, TensorMap own) {
  const planning::Program& program = resources.program();
  const auto for_all = [&](auto visit) {
    for_each_tensor(program, StateKind::parameters, visit);
    for_each_tensor(program, StateKind::statistics, visit);
  };
  const int rank = resources.processes().rank();
  if (!program.splits_replicas()) {
    return rank == 0 ? std::move(own) : TensorMap();
  }
  std::string bytes;
  for_all([&](int /*stage*/, const std::string& name, const auto& /*spec*/, auto /*offset*/) {
    if (rank > 0 && resources.local().first_replica == 0 && own.contains(name)) {
      const Tensor sent = std::move(own.extract(name).mapped());
      bytes.append(reinterpret_cast<const char*>(sent.bytes().data()), sent.bytes().size());
    }
  });
  const std::vector<std::string> parts = resources.processes().peers()->collect(bytes);
  if (rank > 0) {
    return {};
  }
  std::vector<std::string_view> left(parts.begin(), parts.end());
  for_all([&](int stage, const std::string& name, const nn::StateSpec& spec, auto /*offset*/) {
    std::string_view& source = left[resources.local().ranks[program.device_of(0, stage)]];
    if (!source.empty()) {
      const std::span<std::byte> tensor = (own[name] = Tensor(DType::float32, spec.shape)).bytes();
      source.remove_prefix(source.copy(reinterpret_cast<char*>(tensor.data()), tensor.size()));
    }
  });
  return own;
}

void share_statistics(const Resources& resources, const Processes& processes) {
  const planning::Program& program = resources.program();
  const LocalPart& local = resources.local();
  const bool joint = processes.size() > 1;
  if ((joint ? program.options.replicas : local.replicas()) == 1) {
    return;
  }
  const auto size_in = [&](int stage) {
    return program.stages[stage].tracked_elements * size_of(DType::float32);
  };
  std::string bytes;
  for (const auto& [replica, stage, device] : local.stages) {
    if (replica == 0) {
      bytes.resize(bytes.size() + size_in(stage));
      resources.read(device, program.stages[stage].statistics,
                     std::as_writable_bytes(std::span(bytes).last(size_in(stage))));
    }
  }
  bytes = processes.all_gather(
      bytes)[joint ? local.ranks[program.device_of(0, local.stages[0].stage)] : 0];
  std::size_t offset = 0;
  for (const auto& [replica, stage, device] : local.stages) {
    offset = stage == local.stages[0].stage ? 0 : offset;
    resources.write(device, program.stages[stage].statistics,
                    std::as_bytes(std::span(bytes).subspan(offset, size_in(stage))));
    offset += size_in(stage);
  }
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
    return collect_stages(resources, resources.local().first_replica == 0
                                         ? read_parameters(resources, buffer)
                                         : TensorMap());
  };
  if (!program.sharded()) {
    return read([&](const planning::StageLayout& layout) { return layout.moments.at(moment); });
  }
  for (const auto& [replica, stage, device] : resources.local().stages) {
    const planning::StageLayout& layout = program.stages[stage];
    for (const planning::Share& share : layout.shares[replica]) {
      resources.compute_stream(device).copy(
          resources.device(device), resources.at<float>(device, layout.gradients) + share.begin,
          resources.device(device),
          resources.at<float>(device, layout.moments.at(moment)) + share.first_moment,
          (share.end - share.begin) * size_of(DType::float32));
    }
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
  std::vector<std::vector<float>> flat(program.stages.size());
  for (const LocalPart::Stage& own : resources.local().stages) {
    flat[own.stage].resize(program.stages[own.stage].parameters);
  }
  for_each_tensor(
      program, StateKind::parameters,
      [&](int stage, const std::string& name, const nn::StateSpec& spec, std::int64_t offset) {
        if (holds(resources, stage)) {
          nn::pack(spec, values.at(name).values<float>(), std::span(flat[stage]).subspan(offset));
        }
      });
  for (const auto& [replica, stage, device] : resources.local().stages) {
    const planning::StageLayout& layout = program.stages[stage];
    for (const planning::Share& share : layout.shares[replica]) {
      resources.write(
          device, layout.moments.at(moment) + share.first_moment * size_of(DType::float32),
          std::as_bytes(std::span(flat[stage]).subspan(share.begin, share.end - share.begin)));
    }
  }
}

void write_slices(const Resources& resources, const std::map<std::string, int>& cohorts) {
  const planning::Program& program = resources.program();
  if (program.options.inference_only) {
    return;
  }
  for (const auto& [replica, stage, device] : resources.local().stages) {
    const std::vector<core::ParameterSlice> slices =
        planning::slice_table(program, stage, replica, cohorts);
    resources.write(device, program.stages[stage].slices, std::as_bytes(std::span(slices)));
  }
}

void clear_duplicate_gradients(const Resources& resources) {
  const planning::Program& program = resources.program();
  for (const LocalPart::Stage& own : resources.local().stages) {
    const planning::StageLayout& layout = program.stages[own.stage];
    std::int64_t end = layout.parameters;
    const auto clear_down_to = [&](std::int64_t begin) {
      const std::int64_t element = size_of(DType::float32);
      resources.zero(own.device, layout.gradients + begin * element, (end - begin) * element);
    };
    for (std::size_t i = 0; program.sharded() && i < layout.buckets.size(); ++i) {
      clear_down_to(layout.shares[own.replica][i].end);
      end = layout.shares[own.replica][i].begin;
    }
    if (program.sharded() || own.replica > 0) {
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
    if (!holds(resources, stage)) {
      resources.groups().skip(std::ssize(program.stages[stage].buckets));
      continue;
    }
    for (const planning::Bucket& bucket : program.stages[stage].buckets) {
      std::vector<core::Collective::Part> parts;
      for (int replica = resources.local().first_replica; replica < resources.local().end_replica;
           ++replica) {
        const int device = program.device_of(replica, stage);
        parts.push_back(
            {&resources.stream(planning::stream_of(device, planning::Lane::communication)),
             resources.at<float>(device, program.stages[stage].gradients) + bucket.begin});
      }
      resources.groups()
          .among_replicas(program.device_of(resources.local().first_replica, stage))
          .run(core::Exchange::all_gather, parts, bucket.end - bucket.begin);
    }
  }
  resources.synchronize();
}

}  // namespace millrace::runtime
