#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include <millrace/error.hpp>

namespace millrace::cuda {

/// The engines and variants that timing chose, in a JSON file that devices and processes may share.
/// Trouble with the file is one warning, never an error. An empty path stands for no file.
class AutotuneCache {
 public:
  AutotuneCache(std::filesystem::path path, WarningHandler on_warning)
      : path_(std::move(path)), on_warning_(std::move(on_warning)) {}

  [[nodiscard]] std::optional<std::string> find(const std::string& key);
  /// Replaces the file in one step. A file that never was such a cache is left alone.
  void store(const std::string& key, const std::string& engine);

 private:
  using Choices = std::map<std::string, std::string>;

  /// Returns nothing if the file must not be used.
  std::optional<Choices> read();
  void warn_once(const std::string& problem);

  std::filesystem::path path_;
  WarningHandler on_warning_;
  Choices own_;  ///< What was stored here, which is known even without the file.
  bool warned_ = false;
};

}  // namespace millrace::cuda
