#include "data/sharded_safetensors.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

#include "data/folder.hpp"
#include "data/safetensors_header.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

constexpr std::int64_t kMostIndexBytes = 16 << 20;

std::filesystem::path weights_in(const std::filesystem::path& folder) {
  const std::vector<std::string> files = list_folder(folder).files;
  for (const char* ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> found;
    std::copy_if(files.begin(), files.end(), std::back_inserter(found),
                 [&](const std::string& name) { return name.ends_with(ending); });
    if (found.size() > 1) {
      support::fail<DataError>("the folder '{}' holds {}; give the path of one", folder.string(),
                               support::join(found, 4));
    }
    if (!found.empty()) {
      return folder / found[0];
    }
  }
  support::fail<DataError>("the folder '{}' holds no safetensors file; give the path of one",
                           folder.string());
}

/// The names of the files, which lie beside the index.
std::set<std::string> shards_of(const std::string& index) {
  const std::string text = support::InputFile(index).head(kMostIndexBytes);
  std::set<std::string> shards;
  try {
    support::read_json(text, [&](const nlohmann::json& json) {
      for (const nlohmann::json& shard : json.at("weight_map")) {
        if (shards.insert(shard.get<std::string>()).first->find('/') != std::string::npos) {
          support::fail<DataError>("it names {}, which is in another folder", shard.dump());
        }
      }
    });
  } catch (const DataError& error) {
    support::fail<DataError>(
        "'{}' is not an index of safetensors files: {}; give model.safetensors.index.json or the "
        "weights themselves",
        index, error.what());
  }
  return shards;
}

}  // namespace

Safetensors read_sharded_tensors(const std::string& path, std::vector<std::string>& left_out) {
  std::error_code reported_when_opened;
  const std::filesystem::path file = std::filesystem::is_directory(path, reported_when_opened)
                                         ? weights_in(path)
                                         : std::filesystem::path(path);
  if (file.extension() != ".json") {
    return read_known_tensors(file, left_out);
  }
  Safetensors all;
  for (const std::string& name : shards_of(file)) {
    Safetensors shard = read_known_tensors(file.parent_path() / name, left_out);
    all.tensors.merge(shard.tensors);
    all.metadata.merge(shard.metadata);
    if (!shard.tensors.empty()) {
      support::fail<DataError>("'{}' is in two of the files of '{}'; save the weights again",
                               shard.tensors.begin()->first, file.string());
    }
  }
  return all;
}

}  // namespace millrace::data
