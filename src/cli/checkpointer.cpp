#include "cli/checkpointer.hpp"

#include <filesystem>

#include "cli/stored_run.hpp"
#include "cli/text.hpp"
#include "cli/values.hpp"

namespace millrace::cli {
namespace {

/// Under both names for now, so that the first is whole whenever the run is killed.
void keep_also_as(const std::string& path, const std::string& spare) {
  std::error_code failed;
  std::filesystem::create_hard_link(plain_path(path), spare, failed);
  if (failed) {
    std::filesystem::copy_file(path, spare, failed);
  }
  if (failed) {
    refuse("cannot keep the earlier '{}' as '{}': {}; move it away", path, spare, failed.message());
  }
}

}  // namespace

Checkpointer::Checkpointer(const Job& job, Save save, Console& console)
    : path_(job.request.checkpoint), save_(std::move(save)), console_(console) {
  const Request& request = job.request;
  if (path_.empty() || request.processes.rank() > 0) {
    return;
  }
  metadata_ = checkpoint_metadata(job);
  std::error_code unreadable;
  if (!std::filesystem::exists(path_, unreadable) ||
      std::filesystem::file_size(path_, unreadable) == 0 ||
      (request.resumed && same_file(path_, request.resume))) {
    return;
  }
  for (int number = 1; spare_name_.empty() || std::filesystem::exists(spare_name_); ++number) {
    spare_name_ = fmt::format("{}.old-{}", path_, number);
  }
  keep_also_as(path_, spare_name_);
  console.warn(fmt::format(
      "'{0}' exists, and the first save moves it to '{1}'; to continue that run, add --resume {0}",
      path_, spare_name_));
}

Checkpointer::~Checkpointer() {
  std::error_code ignored;
  if (!spare_name_.empty() && std::filesystem::equivalent(path_, spare_name_, ignored)) {
    std::filesystem::remove(spare_name_, ignored);  // Nothing has replaced it.
  }
}

void Checkpointer::save(std::int64_t step, const LoaderPosition& position) {
  if (path_.empty() || saved_step_ == step) {
    return;
  }
  save_(path_, {.position = position, .metadata = metadata_});
  saved_step_ = step;
  console_.line(fmt::format("saved step {} to {}", step, path_));
}

void Checkpointer::try_to_save(std::int64_t step, const LoaderPosition& position) {
  try {
    save(step, position);
  } catch (const NumericError&) {
    throw;
  } catch (const DeviceError&) {
    throw;
  } catch (const Error& error) {
    console_.warn(
        fmt::format("step {} was not saved, and training goes on: {}", step, error.what()));
  }
}

}  // namespace millrace::cli
