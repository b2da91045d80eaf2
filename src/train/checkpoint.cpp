#include <millrace/checkpoint.hpp>

#include "support/text.hpp"
#include "train/agreement.hpp"
#include "train/checkpoint_file.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {
namespace {

using training::CheckpointFile;
using training::TrainingState;

void require_finite_state(const CheckpointFile& file, const std::string& path) {
  for (std::size_t member = 0; member < file.models.size(); ++member) {
    const TrainingState& state = file.models[member];
    const std::string owner = file.ensemble ? fmt::format("member {}: ", member) : "";
    training::require_finite(state.weights, owner, state.steps, path);
    for (const TensorMap& moment : state.moments) {
      training::require_finite(moment, owner + "the optimizer's state of ", state.steps, path);
    }
  }
}

CheckpointInfo info_of(CheckpointFile file) {
  const TrainingState& first = file.models.front();
  return {.steps = first.steps,
          .members = file.ensemble ? static_cast<int>(file.models.size()) : 0,
          .optimizer = first.optimizer,
          .rate_schedule = first.rate_schedule,
          .clip_grad_norm = first.clip_grad_norm,
          .seed = first.seed,
          .position = file.caller.position,
          .metadata = std::move(file.caller.metadata),
          .extra = std::move(file.caller.extra)};
}

void require_file_fits(Members members, const CheckpointFile& file, const std::string& path) {
  const auto describe = [](bool ensemble, std::int64_t size) {
    return ensemble ? fmt::format("an ensemble of {}", size) : "a single model";
  };
  const std::string stored = describe(file.ensemble, std::ssize(file.models));
  const std::string own = describe(members.ensemble() != nullptr, members.size());
  try {
    if (stored != own) {
      support::fail<DataError>("it holds {0}, not {1}; train {0}", stored, own);
    }
    for (int member = 0; member < members.size(); ++member) {
      training::require_restorable(members[member].impl(), file.models[member]);
    }
  } catch (const DataError& error) {
    support::fail<DataError>("cannot resume from '{}': {}", path, error.what());
  }
}

void warn_of_changed_settings(const Trainer::Impl& trainer, const TrainingState& stored,
                              const std::string& path) {
  const TrainerOptions& options = trainer.options;
  const std::vector<std::string> changes =
      training::changed_settings(stored, {.seed = options.seed,
                                          .optimizer = trainer.optimizer,
                                          .rate_schedule = options.rate_schedule,
                                          .clip_grad_norm = options.clip_grad_norm});
  if (!changes.empty()) {
    support::tell(options.on_warning,
                  "'{}' sets {}; to keep the trainer's, set ResumeOptions::keep_settings", path,
                  support::join(changes));
  }
}

}  // namespace

void save_checkpoint(Members members, const std::string& path, const CheckpointOptions& options) {
  CheckpointFile file{.ensemble = members.ensemble() != nullptr, .caller = options};
  for (int member = 0; member < members.size(); ++member) {
    file.models.push_back(training::snapshot(members[member]));
  }
  const Processes& processes = members[0].impl().options.processes;
  training::fail_together(processes, file.models.front().steps, [&] {
    if (processes.rank() == 0) {
      require_finite_state(file, path);
      write_safetensors(path, training::encode_checkpoint(std::move(file)));
    }
  });
}

CheckpointInfo load_checkpoint(Members members, const std::string& path,
                               const ResumeOptions& options) {
  for (int member = 0; member < members.size(); ++member) {
    members[member].synchronize();  // A member that has failed throws before any is changed.
  }
  CheckpointFile file;
  const Processes& processes = members[0].impl().options.processes;
  training::fail_together(processes, 0, [&] {
    file = training::decode_checkpoint(read_safetensors(path), path);
    require_file_fits(members, file, path);
  });
  processes.require_same({{"the checkpoint's checksum", file.checksum},
                          {"keeping the settings", options.keep_settings ? "on" : "off"}});
  if (!options.keep_settings) {
    warn_of_changed_settings(members[0].impl(), file.models.front(), path);
  }
  for (int member = 0; member < members.size(); ++member) {
    training::restore(members[member].impl(), file.models[member], options.keep_settings);
  }
  return info_of(std::move(file));
}

CheckpointInfo read_checkpoint_info(const std::string& path) {
  return info_of(training::decode_checkpoint(read_safetensors(path), path));
}

}  // namespace millrace
