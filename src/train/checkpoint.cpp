#include <millrace/checkpoint.hpp>

#include <millrace/ensemble.hpp>

#include "support/text.hpp"
#include "train/checkpoint_file.hpp"
#include "train/engine.hpp"

namespace millrace {
namespace {

using training::CheckpointFile;
using training::TrainingState;

/// A Trainer's one engine, or those of an Ensemble.
struct Trainees {
  explicit Trainees(Trainer& trainer) : engines{&trainer.engine()} {}
  explicit Trainees(Ensemble& members) : ensemble(true) {
    for (int member = 0; member < members.size(); ++member) {
      engines.push_back(&members.member(member).engine());
    }
  }

  [[nodiscard]] const TrainerOptions& options() const { return engines.front()->options(); }

  std::vector<training::Engine*> engines;
  bool ensemble = false;
};

/// Runs `action`, and makes all processes throw if it throws in any, so that they stay in step.
/// `step` is that of a NumericError.
template <typename Action>
void fail_together(const Processes& processes, std::int64_t step, Action action) {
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
      case 'D':
        throw DataError(message);
      case 'I':
        throw InvalidArgument(message);
      default:
        throw Error(message);
    }
  }
}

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

void save_trainees(const Trainees& trainees, const std::string& path,
                   const CheckpointOptions& options) {
  CheckpointFile file{.ensemble = trainees.ensemble, .caller = options};
  for (training::Engine* engine : trainees.engines) {
    file.models.push_back(engine->training_state());
  }
  const Processes& processes = trainees.options().processes;
  fail_together(processes, file.models.front().steps, [&] {
    if (processes.rank() == 0) {
      require_finite_state(file, path);
      write_safetensors(path, training::encode_checkpoint(std::move(file)));
    }
  });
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

void require_file_fits(const Trainees& trainees, const CheckpointFile& file,
                       const std::string& path) {
  const auto describe = [](bool ensemble, std::size_t size) {
    return ensemble ? fmt::format("an ensemble of {}", size) : "a single model";
  };
  try {
    if (file.ensemble != trainees.ensemble || file.models.size() != trainees.engines.size()) {
      support::fail<DataError>("it holds {0}, not {1}; train {0}",
                               describe(file.ensemble, file.models.size()),
                               describe(trainees.ensemble, trainees.engines.size()));
    }
    for (std::size_t member = 0; member < file.models.size(); ++member) {
      trainees.engines[member]->require_restorable(file.models[member]);
    }
  } catch (const DataError& error) {
    support::fail<DataError>("cannot resume from '{}': {}", path, error.what());
  }
}

void warn_of_changed_settings(const training::Engine& engine, const TrainingState& stored,
                              const std::string& path) {
  const TrainerOptions& options = engine.options();
  const std::vector<std::string> changes =
      training::changed_settings(stored, {.seed = options.seed,
                                          .optimizer = engine.optimizer(),
                                          .rate_schedule = options.rate_schedule,
                                          .clip_grad_norm = options.clip_grad_norm});
  if (!changes.empty() && options.on_warning) {
    options.on_warning(
        fmt::format("'{}' sets {}; to keep the trainer's, set ResumeOptions::keep_settings", path,
                    support::join(changes)));
  }
}

CheckpointInfo load_trainees(const Trainees& trainees, const std::string& path,
                             const ResumeOptions& options) {
  for (training::Engine* engine : trainees.engines) {
    engine->executor().synchronize();  // A member that has failed throws before any is changed.
  }
  CheckpointFile file;
  const Processes& processes = trainees.options().processes;
  fail_together(processes, 0, [&] {
    file = training::decode_checkpoint(read_safetensors(path), path);
    require_file_fits(trainees, file, path);
  });
  processes.require_same({{"the checkpoint's checksum", file.checksum},
                          {"keeping the settings", options.keep_settings ? "on" : "off"}});
  if (!options.keep_settings) {
    warn_of_changed_settings(*trainees.engines.front(), file.models.front(), path);
  }
  for (std::size_t member = 0; member < file.models.size(); ++member) {
    trainees.engines[member]->restore(file.models[member], options.keep_settings);
  }
  return info_of(std::move(file));
}

}  // namespace

void save_checkpoint(Trainer& trainer, const std::string& path, const CheckpointOptions& options) {
  save_trainees(Trainees(trainer), path, options);
}

void save_checkpoint(Ensemble& ensemble, const std::string& path,
                     const CheckpointOptions& options) {
  save_trainees(Trainees(ensemble), path, options);
}

CheckpointInfo load_checkpoint(Trainer& trainer, const std::string& path,
                               const ResumeOptions& options) {
  return load_trainees(Trainees(trainer), path, options);
}

CheckpointInfo load_checkpoint(Ensemble& ensemble, const std::string& path,
                               const ResumeOptions& options) {
  return load_trainees(Trainees(ensemble), path, options);
}

CheckpointInfo read_checkpoint_info(const std::string& path) {
  return info_of(training::decode_checkpoint(read_safetensors(path), path));
}

}  // namespace millrace
