#include "train/agreement.hpp"

#include "core/digest.hpp"
#include "nn/optimizer.hpp"
#include "runtime/resources.hpp"
#include "support/text.hpp"

namespace millrace {
namespace training {
namespace {

std::string model_fact(const nn::Network& network) {
  core::Digest digest;
  std::int64_t parameters = 0;
  for (const nn::Node& node : network.nodes) {
    digest.add(fmt::format("{} {} {} {}", node.name, to_string(node.shape()),
                           support::join(node.absorbed), node.loss_weight));
    digest.add(std::as_bytes(std::span(node.inputs)));
    digest.add(node.layer ? node.signature().settings : "");
    for (std::size_t i = 0; node.layer && i < node.signature().parameters.size(); ++i) {
      digest.add(to_string(node.signature().parameters[i].shape));
      parameters += element_count(node.signature().parameters[i].shape);
    }
  }
  return fmt::format("{} parameters, {}", parameters, digest.text());
}

std::string commands_fact(const planning::Program& program) {
  core::Digest digest;
  for (const planning::Segment& segment : program.segments) {
    for (const planning::Command& command : segment.commands) {
      const std::array<std::int64_t, 5> words{
          static_cast<std::int64_t>(command.kind), command.stream, command.stage,
          command.micro_batch, command.writes.empty() ? 0 : command.writes[0].bytes()};
      digest.add(std::as_bytes(std::span(words)));
    }
  }
  return digest.text();
}

std::string optimizer_fact(const Optimizer& optimizer) {
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) {
    return fmt::format("sgd, lr {}, momentum {}, weight decay {}", sgd->lr, sgd->momentum,
                       sgd->weight_decay);
  }
  const auto describe = [](const char* name, const auto& adam) {
    return fmt::format("{}, lr {}, betas {} and {}, epsilon {}, weight decay {}", name, adam.lr,
                       adam.beta1, adam.beta2, adam.epsilon, adam.weight_decay);
  };
  return std::holds_alternative<Adam>(optimizer) ? describe("adam", std::get<Adam>(optimizer))
                                                 : describe("adamw", std::get<AdamW>(optimizer));
}

std::string groups_fact(const std::vector<ParameterGroup>& groups) {
  std::vector<std::string> facts;
  facts.reserve(groups.size());
  for (const ParameterGroup& group : groups) {
    facts.push_back(fmt::format(
        "{}{}: {}", group.combines ? "also " : "", support::join(group.names, group.names.size()),
        group.frozen ? "frozen"
                     : fmt::format("lr x {}, weight decay {}", group.lr_scale,
                                   group.weight_decay ? fmt::format("{}", *group.weight_decay)
                                                      : "unchanged")));
  }
  return fmt::format("[{}]", support::join(facts, facts.size()));
}

std::string rate_fact(const RateSchedule& schedule) {
  const auto* cosine = std::get_if<CosineRate>(&schedule);
  const auto [warmup, start] = nn::opening_of(schedule);
  return (cosine == nullptr
              ? "constant"
              : fmt::format("cosine to {} in {} steps", cosine->final_lr, cosine->steps)) +
         (warmup + start > 0 ? fmt::format(", warm-up {} after step {}", warmup, start) : "");
}

}  // namespace

const planning::Program& agreed(const planning::Program& program, const Devices& devices,
                                const Optimizer& optimizer, const TrainerOptions& options) {
  if (options.processes.size() == 1) {
    return program;
  }
  const PlanOptions& plan = program.options;
  const std::string device = devices.size() > 0 ? devices.info(0).name : "none";
  options.processes.require_same(
      {{"the model", model_fact(program.network)},
       {"the replicas", std::to_string(plan.replicas)},
       {"the processes in a replica", std::to_string(plan.processes_per_replica)},
       {"the neighbours", plan.neighbours == Neighbours::stages ? "stages" : "replicas"},
       {"the batch", std::to_string(plan.batch)},
       {"the cuts",
        fmt::format("[{}]", support::join(plan.split_before, plan.split_before.size()))},
       {"the micro-batches", std::to_string(program.rows[0].size())},
       {"the norm rows", std::to_string(plan.norm_rows)},
       {"the schedule", plan.schedule},
       {"the precision", to_string(plan.precision)},
       {"the sharding of the optimizer", program.sharded() ? "on" : "off"},
       {"the kind of device", device.substr(0, device.find(':'))},
       {"the optimizer", optimizer_fact(optimizer)},
       {"the parameter groups", groups_fact(plan.parameter_groups)},
       {"the learning-rate schedule", rate_fact(options.rate_schedule)},
       {"the clipping norm", fmt::format("{}", options.clip_grad_norm)},
       {"the seed", std::to_string(options.seed)}});
  // Apart, because most of the differences above would also show here.
  options.processes.require_same({{"the plan", commands_fact(program)}});
  return program;
}

void fail_together(const Processes& processes, std::int64_t step,
                   const std::function<void()>& action) {
  std::exception_ptr own;
  std::string report;  // A letter for the type, then the message.
  const auto note = [&](char type, const std::exception& error) {
    own = std::current_exception();
    report = type + std::string(error.what());
  };
  try {
    action();
  } catch (const NumericError& error) {
    note('N', error);
  } catch (const UnreadableImage& error) {
    note('U', error);
  } catch (const DataError& error) {
    note('D', error);
  } catch (const InvalidArgument& error) {
    note('I', error);
  } catch (const std::exception& error) {
    note('E', error);
  }
  const std::vector<std::string> reports = processes.all_gather(report);
  if (own) {
    std::rethrow_exception(own);
  }
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    if (reports[rank].empty()) {
      continue;
    }
    const std::string message = fmt::format("rank {}: {}", rank, reports[rank].substr(1));
    switch (reports[rank].front()) {
      case 'N':
        throw NumericError(message, step);
      case 'U':
        throw UnreadableImage(message);
      case 'D':
        throw DataError(message);
      case 'I':
        throw InvalidArgument(message);
      default:
        throw Error(message);
    }
  }
}

void require_same_weights(const TensorMap& weights, const Processes& processes) {
  if (processes.size() == 1) {
    return;
  }
  core::Digest digest;
  for (const auto& [name, tensor] : weights) {
    digest.add(name);
    digest.add(tensor.bytes());
  }
  processes.require_same({{"the weights", digest.text()}});
}

}  // namespace training

Shard shard_of(const Plan& plan, const Processes& processes) {
  return runtime::LocalPart(plan.program(), processes).shard;
}

std::vector<int> ranks_of(const Plan& plan, const Processes& processes) {
  return runtime::LocalPart(plan.program(), processes).ranks;
}

}  // namespace millrace
