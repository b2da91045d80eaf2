#include "backend/cuda/autotune_cache.hpp"

#include <fstream>
#include <iterator>
#include <utility>

#include "support/file.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

constexpr int kCacheVersion = 1;
/// It sorts before "choices", so every cache starts with it.
constexpr const char* kVersionKey = "autotune_cache_version";

/// True for a cache that was cut short or damaged later on, too.
bool starts_like_cache(std::istream& file) {
  const std::string expected = fmt::format("{{\"{}\"", kVersionKey);
  std::string start;
  for (char letter = 0; start.size() < expected.size() && file >> letter;) {
    start += letter;
  }
  file.clear();
  file.seekg(0);
  return expected.starts_with(start);
}

}  // namespace

std::optional<std::string> AutotuneCache::find(const std::string& key) {
  Choices choices = read().value_or(Choices{});
  choices.insert(own_.begin(), own_.end());
  const auto choice = choices.find(key);
  return choice != choices.end() ? std::optional(choice->second) : std::nullopt;
}

void AutotuneCache::store(const std::string& key, const std::string& engine) {
  own_[key] = engine;
  // Read again, to keep what others have added while this choice was being timed.
  std::optional<Choices> choices = read();
  if (!choices) {
    return;
  }
  (*choices)[key] = engine;
  const nlohmann::json document{{kVersionKey, kCacheVersion}, {"choices", *choices}};
  std::error_code reported_when_written;
  std::filesystem::create_directories(path_.parent_path(), reported_when_written);
  try {
    support::replace_file(path_, document.dump(2) + "\n");
  } catch (const Error& error) {
    warn_once(fmt::format("cannot be written: {}", error.what()));
  }
}

std::optional<AutotuneCache::Choices> AutotuneCache::read() {
  if (path_.empty()) {
    return std::nullopt;
  }
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(path_, ignored);
  if (!std::filesystem::exists(status)) {
    return Choices{};
  }
  std::ifstream file;
  if (std::filesystem::is_regular_file(status)) {
    file.open(path_);
  }
  if (!file.is_open() || !starts_like_cache(file)) {
    warn_once(
        "is damaged, unreadable or another kind of file, and is left alone; remove it or "
        "choose another path");
    return std::nullopt;
  }
  Choices choices;
  try {
    support::read_json(std::string(std::istreambuf_iterator<char>(file), {}),
                       [&](const nlohmann::json& document) {
                         if (document.at(kVersionKey) == kCacheVersion) {
                           document.at("choices").get_to(choices);
                         } else {
                           warn_once("has another format version, and is started afresh");
                         }
                       });
  } catch (const DataError&) {
    warn_once("is damaged, and is started afresh");
  }
  return choices;
}

void AutotuneCache::warn_once(const std::string& problem) {
  if (!std::exchange(warned_, true) && on_warning_) {
    on_warning_(fmt::format("the autotune cache {} {}", path_.string(), problem));
  }
}

}  // namespace millrace::cuda
