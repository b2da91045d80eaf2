#include "train/checkpointer.hpp"

#include <algorithm>
#include <filesystem>

#include "support/json.hpp"
#include "support/outputs.hpp"
#include "support/text.hpp"
#include "train/agreement.hpp"
#include "train/trainer_impl.hpp"
#include "train/training_state.hpp"

namespace millrace::training {
namespace {

using support::good_path;

/// A JSON object in the metadata. The loop adds its own state to any that the caller gives.
constexpr const char* kSettingsKey = "millrace.settings";

/// A loss counts as diverged above this many times the lowest so far, plus the margin.
constexpr double kDivergedFactor = 2;
constexpr double kDivergedMargin = 0.1;

std::string settings_in(const std::map<std::string, std::string>& metadata) {
  return metadata.contains(kSettingsKey) ? metadata.at(kSettingsKey) : "{}";
}

/// `pattern(1)`, `pattern(2)` or the first after them that does not exist.
std::string unused_name(const std::function<std::string(int)>& pattern) {
  int number = 1;
  while (support::exists(pattern(number))) {
    ++number;
  }
  return pattern(number);
}

/// Under both names, so that the first is whole whenever the run is killed.
std::error_code keep_also_as(const std::string& path, const std::string& second) {
  std::error_code failed;
  std::filesystem::remove(second, failed);
  std::filesystem::create_hard_link(support::plain_path(path), second, failed);
  if (failed) {
    std::filesystem::copy_file(path, second, failed);
  }
  return failed;
}

}  // namespace

Checkpointer::Checkpointer(Members members, const Dataset& data, const TrainingOptions& options)
    : members_(members),
      options_(options),
      trainer_(members[0].impl().options),
      path_(options.checkpoint),
      writes_(trainer_.processes.rank() == 0),
      weights_(trainer_.processes.all_gather(options.save).front()),
      data_rows_(data.rows()),
      earlier_rates_{members[0].impl().optimizer, trainer_.rate_schedule} {
  const bool continues = support::same_file(path_, options.resume);
  const bool resumes = !options.resume.empty() && (!continues || support::exists(path_));
  trainer_.processes.require_same({{"the checkpoint to resume", resumes ? "found" : "none"}});
  if (resumes || !path_.empty() || !weights_.empty()) {
    fingerprint_ = writes_ ? data.fingerprint() : "";
  }
  if (resumes) {
    fingerprint_ = trainer_.processes.all_gather(fingerprint_).front();
  }
  if (writes_) {
    claim_files();
  }
  if (resumes) {
    resume();
  } else if (continues) {
    support::tell(options.on_note, "{} does not exist yet, so training starts anew", path_);
  }
  if (writes_ && resumes && continues) {
    unproven_step_ = members[0].steps();
  } else if (writes_) {
    set_aside_earlier_run();
  }
}

Checkpointer::~Checkpointer() {
  std::error_code ignored;
  if (!spare_name_.empty()) {
    std::filesystem::remove(spare_name_, ignored);  // Nothing has replaced the file.
  }
}

std::string Checkpointer::weights_path(int member) const {
  return members_.ensemble() != nullptr ? support::member_path(weights_, member) : weights_;
}

void Checkpointer::claim_files() {
  const int ensemble = members_.ensemble() != nullptr ? members_.size() : 0;
  const std::vector<support::NamedFile> outputs =
      support::training_outputs(weights_, options_.save_best, ensemble, path_, options_.log);
  support::require_harmless(outputs, {{"--resume", options_.resume}});
  claims_ = support::claim_all(outputs);
  std::int64_t bytes = 0;
  for (const StageInfo& stage : members_[0].plan().stages()) {
    // Running statistics and the header add little.
    bytes += members_.size() * stage.parameters * size_of(DType::float32) * 101 / 100;
  }
  if (!weights_.empty()) {
    room_.emplace(weights_path(0)).reserve(bytes);
  }
  if (!options_.save_best.empty()) {
    support::Replacement(support::member_files({"", options_.save_best}, ensemble)[0].path)
        .reserve(bytes);
  }
  if (!path_.empty()) {
    support::Replacement(path_).reserve(bytes * (1 + state_count(members_[0].impl().optimizer)));
  }
}

void Checkpointer::resume() {
  const CheckpointInfo info = load_checkpoint(members_, options_.resume, {.keep_settings = true});
  std::int64_t rows = data_rows_;
  std::string fingerprint;
  try {
    support::read_json(settings_in(info.metadata), [&](const nlohmann::json& json) {
      rows = json.value("data_rows", rows);
      fingerprint = json.value("data_fingerprint", fingerprint_);
      if (json.contains("lowest_loss")) {
        lowest_loss_ = json.at("lowest_loss").get<double>();
      }
    });
  } catch (const DataError& error) {
    support::fail<DataError>("the settings in '{}' are damaged: {}; start from its weights",
                             options_.resume, error.what());
  }
  start_ = info.position;
  if (rows != data_rows_ || fingerprint != fingerprint_) {
    support::tell(trainer_.on_warning, "the data has {}, so the epoch starts again",
                  rows == data_rows_
                      ? "as many rows as before, but other ones"
                      : fmt::format("{} and had {}", support::counted(data_rows_, "row"), rows));
    start_ = {info.position.epoch, 0};
    lowest_loss_.reset();
  }
  earlier_rates_ = {info.optimizer, info.rate_schedule};
  point_to(options_.resume, info.steps);
}

void Checkpointer::set_aside_earlier_run() {
  std::error_code unreadable;
  if (!support::exists(path_) || std::filesystem::file_size(path_, unreadable) == 0) {
    return;
  }
  const std::string spare = unused_name([&](int n) { return fmt::format("{}.old-{}", path_, n); });
  if (const std::error_code failed = keep_also_as(path_, spare)) {
    support::fail("cannot keep the earlier '{}' as '{}': {}; move it away", path_, spare,
                  failed.message());
  }
  spare_name_ = spare;
  support::tell(
      trainer_.on_warning,
      "'{0}' exists, and the first save moves it to '{1}'; to continue that run, add --resume {0}",
      path_, spare);
}

bool Checkpointer::is_sound(double loss) const {
  return !lowest_loss_ || loss <= kDivergedFactor * *lowest_loss_ + kDivergedMargin;
}

void Checkpointer::observe(double loss, double recent_mean) {
  if (unproven_step_ && is_sound(loss)) {
    if (const std::error_code failed = keep_also_as(path_, good_path(path_))) {
      support::tell(trainer_.on_warning, "cannot keep '{}' as '{}': {}", path_, good_path(path_),
                    failed.message());
    }
    point_to(path_, *unproven_step_);
    unproven_step_.reset();
  }
  recent_loss_ = recent_mean;
  lowest_loss_ = std::min(lowest_loss_.value_or(recent_mean), recent_mean);
}

void Checkpointer::point_to(const std::string& checkpoint, std::int64_t step) const {
  if (writes_ && options_.on_saved) {
    const std::string good = good_path(checkpoint);
    const bool differs = support::exists(good) && !support::same_file(checkpoint, good);
    options_.on_saved({.step = step, .path = checkpoint, .sound_path = differs ? good : ""});
  }
}

void Checkpointer::write(const std::string& path, const LoaderPosition& position) {
  CheckpointOptions contents{.position = position, .metadata = options_.checkpoint_metadata};
  contents.metadata.insert(options_.metadata.begin(), options_.metadata.end());
  support::read_json(settings_in(contents.metadata), [&](nlohmann::json settings) {
    settings["data_rows"] = data_rows_;
    settings["data_fingerprint"] = fingerprint_;
    if (lowest_loss_) {
      settings["lowest_loss"] = *lowest_loss_;
    }
    contents.metadata[kSettingsKey] =
        settings.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  });
  save_checkpoint(members_, path, contents);
  support::tell(options_.on_note, "saved step {} to {}", members_[0].steps(), path);
}

void Checkpointer::save(const LoaderPosition& position) {
  const std::int64_t step = members_[0].steps();
  if (path_.empty() || saved_step_ == step) {
    return;
  }
  write(path_, position);
  saved_step_ = step;
  if (!writes_) {
    return;
  }
  const std::string good = good_path(path_);
  if (const std::string spare = std::exchange(spare_name_, {});
      !spare.empty() && !support::same_file(good, options_.resume)) {
    std::error_code none;
    std::filesystem::rename(good, good_path(spare), none);
  }
  unproven_step_ = step;
  point_to(path_, step);
  if (!is_sound(recent_loss_) && support::exists(good)) {
    support::tell(trainer_.on_warning,
                  "the loss has risen from {:.4g} to {:.4g}; '{}' is from before that",
                  lowest_loss_.value_or(0), recent_loss_, good);
  }
}

void Checkpointer::try_to_save(const LoaderPosition& position) {
  try {
    save(position);
  } catch (const NumericError&) {
    throw;
  } catch (const DeviceError&) {
    throw;
  } catch (const Error& error) {
    support::tell(trainer_.on_warning, "step {} was not saved: {}", members_[0].steps(),
                  error.what());
  }
}

void Checkpointer::rescue(const LoaderPosition& position) {
  room_.reset();
  const std::int64_t step = members_[0].steps();
  if (!path_.empty()) {
    save(position);
  } else if (!weights_.empty()) {
    const std::string path = unused_name([&](int n) {
      return fmt::format("{}.step-{}{}.ckpt", weights_, step, n > 1 ? fmt::format("-{}", n) : "");
    });
    write(path, position);
    point_to(path, step);
  }
}

void Checkpointer::save_weights() {
  room_.reset();
  const std::int64_t step = members_[0].steps();
  const bool ensemble = members_.ensemble() != nullptr;
  fail_together(trainer_.processes, step, [&] {
    for (int member = 0; member < members_.size(); ++member) {
      require_finite(members_[member].weights(), ensemble ? fmt::format("member {}: ", member) : "",
                     step, weights_);
    }
  });
  for (int member = 0; !weights_.empty() && member < members_.size(); ++member) {
    members_[member].save_weights(weights_path(member), options_.metadata);
    support::tell(writes_ ? options_.on_note : WarningHandler(), "saved {} to {}",
                  ensemble ? fmt::format("member {}", member) : "the weights",
                  weights_path(member));
  }
  if (writes_ && !weights_.empty() && options_.on_saved) {
    options_.on_saved({.step = step, .path = weights_path(0), .is_checkpoint = false});
  }
}

}  // namespace millrace::training
