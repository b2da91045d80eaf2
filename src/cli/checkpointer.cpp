#include "cli/checkpointer.hpp"

#include <algorithm>
#include <filesystem>

#include "cli/outputs.hpp"
#include "cli/resume.hpp"
#include "cli/stored_run.hpp"
#include "cli/text.hpp"
#include "cli/values.hpp"
#include "support/text.hpp"

namespace millrace::cli {
namespace {

/// A loss counts as diverged above this many times the lowest so far, plus the margin.
constexpr double kDivergedFactor = 2;
constexpr double kDivergedMargin = 0.1;

bool file_exists(const std::string& path) {
  std::error_code unreadable;
  return std::filesystem::exists(path, unreadable);
}

/// `pattern(1)`, `pattern(2)` or the first after them that does not exist.
std::string unused_name(const std::function<std::string(int)>& pattern) {
  int number = 1;
  while (file_exists(pattern(number))) {
    ++number;
  }
  return pattern(number);
}

/// Under both names, so that the first is whole whenever the run is killed.
std::error_code keep_also_as(const std::string& path, const std::string& second) {
  std::error_code failed;
  std::filesystem::remove(second, failed);
  std::filesystem::create_hard_link(plain_path(path), second, failed);
  if (failed) {
    std::filesystem::copy_file(path, second, failed);
  }
  return failed;
}

}  // namespace

Checkpointer::Checkpointer(const Job& job, Save save, Console& console)
    : job_(job),
      path_(job.request.checkpoint),
      writes_(job.request.processes.rank() == 0),
      weights_(job.request.processes.all_gather(job.request.save).front()),
      save_(std::move(save)),
      console_(console) {
  const Request& request = job.request;
  if (!writes_) {
    return;
  }
  hold_room();
  if (resumes_same_data(job)) {
    lowest_loss_ = request.resumed->lowest_loss;
  }
  if (request.resumed) {
    point_to(request.resume, request.resumed->checkpoint.steps, path_);
  }
  if (request.resumed && same_file(path_, request.resume)) {
    unproven_step_ = request.resumed->checkpoint.steps;
  } else {
    set_aside_earlier_run();
  }
}

Checkpointer::~Checkpointer() {
  std::error_code ignored;
  if (!spare_name_.empty()) {
    std::filesystem::remove(spare_name_, ignored);  // Nothing has replaced the file.
  }
}

void Checkpointer::hold_room() {
  const Request& request = job_.request;
  // Running statistics and the header add little.
  const std::int64_t weights = std::max(request.ensemble, 1) *
                               (job_.model.parameter_count() * size_of(DType::float32) * 101 / 100);
  if (!weights_.empty()) {
    room_.emplace_back(request.ensemble > 0 ? member_path(weights_, 0) : weights_).reserve(weights);
  }
  if (!path_.empty()) {
    support::Replacement(path_).reserve(weights * (1 + state_count(job_.optimizer)));
  }
}

void Checkpointer::set_aside_earlier_run() {
  std::error_code unreadable;
  if (!file_exists(path_) || std::filesystem::file_size(path_, unreadable) == 0) {
    return;
  }
  const std::string spare = unused_name([&](int n) { return fmt::format("{}.old-{}", path_, n); });
  if (const std::error_code failed = keep_also_as(path_, spare)) {
    refuse("cannot keep the earlier '{}' as '{}': {}; move it away", path_, spare,
           failed.message());
  }
  spare_name_ = spare;
  console_.warn(fmt::format(
      "'{0}' exists, and the first save moves it to '{1}'; to continue that run, add --resume {0}",
      path_, spare));
}

bool Checkpointer::is_sound(double loss) const {
  return !lowest_loss_ || loss <= kDivergedFactor * *lowest_loss_ + kDivergedMargin;
}

void Checkpointer::observe(double loss, double recent_mean) {
  if (unproven_step_ && is_sound(loss)) {
    if (const std::error_code failed = keep_also_as(path_, good_path(path_))) {
      console_.warn(
          fmt::format("cannot keep '{}' as '{}': {}", path_, good_path(path_), failed.message()));
    }
    point_to(path_, *std::exchange(unproven_step_, std::nullopt), path_);
  }
  recent_loss_ = recent_mean;
  lowest_loss_ = std::min(lowest_loss_.value_or(recent_mean), recent_mean);
}

void Checkpointer::point_to(const std::string& path, std::int64_t step,
                            const std::string& output) const {
  std::string line =
      fmt::format("step {} is kept; continue with --resume {}", step, support::shell_word(path));
  line += output.empty() ? "" : " --checkpoint " + support::shell_word(output);
  line += weights_.empty() ? "" : " --save " + support::shell_word(weights_);
  if (const std::string good = good_path(path); file_exists(good) && !same_file(path, good)) {
    line +=
        fmt::format(", or from before any divergence with --resume {}", support::shell_word(good));
  }
  set_last_words(line);
}

void Checkpointer::write(const std::string& path, std::int64_t step,
                         const LoaderPosition& position) {
  save_(path, {.position = position, .metadata = checkpoint_metadata(job_, lowest_loss_)});
  console_.line(fmt::format("saved step {} to {}", step, path));
}

void Checkpointer::save(std::int64_t step, const LoaderPosition& position) {
  if (path_.empty() || saved_step_ == step) {
    return;
  }
  write(path_, step, position);
  saved_step_ = step;
  if (!writes_) {
    return;
  }
  const std::string good = good_path(path_);
  if (const std::string spare = std::exchange(spare_name_, {});
      !spare.empty() && !same_file(good, job_.request.resume)) {
    std::error_code none;
    std::filesystem::rename(good, good_path(spare), none);
  }
  unproven_step_ = step;
  point_to(path_, step, path_);
  if (!is_sound(recent_loss_) && file_exists(good)) {
    console_.warn(fmt::format("the loss has risen from {:.4g} to {:.4g}; '{}' is from before that",
                              lowest_loss_.value_or(0), recent_loss_, good));
  }
}

void Checkpointer::try_to_save(std::int64_t step, const LoaderPosition& position) {
  try {
    save(step, position);
  } catch (const NumericError&) {
    throw;
  } catch (const DeviceError&) {
    throw;
  } catch (const Error& error) {
    console_.warn(fmt::format("step {} was not saved: {}", step, error.what()));
  }
}

void Checkpointer::rescue(std::int64_t step, const LoaderPosition& position) {
  release_room();
  if (!path_.empty()) {
    save(step, position);
  } else if (!weights_.empty()) {
    const std::string path = unused_name([&](int n) {
      return fmt::format("{}.step-{}{}.ckpt", weights_, step, n > 1 ? fmt::format("-{}", n) : "");
    });
    write(path, step, position);
    if (writes_) {
      point_to(path, step, "");
    }
  } else if (writes_ && !job_.request.resumed) {
    set_last_words("nothing was saved, because there is neither --checkpoint nor --save");
  }
}

}  // namespace millrace::cli
