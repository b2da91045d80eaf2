#include "train/checkpoint_file.hpp"

#include <zlib.h>

#include <algorithm>
#include <cmath>

#include "nn/optimizer.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace millrace::training {
namespace {

using StateJson = nlohmann::json;

constexpr const char* kCheckpointVersion = "1";
constexpr const char* kOwnKeys = "millrace.checkpoint.";
constexpr const char* kVersionKey = "millrace.checkpoint.version";
constexpr const char* kChecksumKey = "millrace.checkpoint.crc32";
constexpr const char* kStateKey = "millrace.checkpoint.state";
constexpr const char* kParameterStepsKey = "parameter_steps";
constexpr const char* kMomentPrefix = "optimizer/";
constexpr const char* kExtraPrefix = "extra/";
/// Leaves room to count on without overflow.
constexpr std::int64_t kLargestCounter = std::int64_t{1} << 62;

/// Of the contents and not of the bytes, so that it can lie inside the file that it guards.
std::string checksum_of(const Safetensors& contents) {
  uLong crc = 0;
  const auto add_bytes = [&crc](const void* bytes, std::size_t size) {
    if (size > 0) {  // A null pointer would start the sum again.
      crc = crc32_z(crc, static_cast<const Bytef*>(bytes), size);
    }
  };
  const auto add_text = [&](const std::string& text) { add_bytes(text.c_str(), text.size() + 1); };
  for (const auto& [key, value] : contents.metadata) {
    if (key != kChecksumKey) {
      add_text(key);
      add_text(value);
    }
  }
  for (const auto& [name, tensor] : contents.tensors) {
    add_text(name);
    add_text(to_string(tensor.dtype()));
    add_bytes(tensor.shape().data(), tensor.shape().size() * sizeof(std::int64_t));
    add_bytes(tensor.bytes().data(), tensor.bytes().size());
  }
  return fmt::format("{:08x}", crc);
}

/// Calls visit(key, setting) for each of an optimizer's settings.
template <typename Visit>
void for_each_setting(Optimizer& optimizer, Visit visit) {
  std::visit(
      [&]<typename Kind>(Kind& settings) {
        visit("lr", settings.lr);
        visit("weight_decay", settings.weight_decay);
        if constexpr (std::is_same_v<Kind, Sgd>) {
          visit("momentum", settings.momentum);
        } else {
          visit("beta1", settings.beta1);
          visit("beta2", settings.beta2);
          visit("epsilon", settings.epsilon);
        }
      },
      optimizer);
}

StateJson settings_json(const TrainingState& state) {
  StateJson json;
  json["seed"] = state.seed;
  json["optimizer"] = optimizer_name(state.optimizer);
  Optimizer optimizer = state.optimizer;
  for_each_setting(optimizer, [&](const char* key, double value) { json[key] = value; });
  // JSON has no infinity, and no norm exceeds the largest double either.
  json["clip_grad_norm"] = std::min(state.clip_grad_norm, std::numeric_limits<double>::max());
  json["warmup"] = nn::opening_of(state.rate_schedule).warmup;
  json["schedule_start"] = nn::opening_of(state.rate_schedule).start;
  json["cosine"] = nullptr;
  if (const auto* cosine = std::get_if<CosineRate>(&state.rate_schedule)) {
    json["cosine"]["steps"] = cosine->steps;
    json["cosine"]["final_lr"] = cosine->final_lr;
  }
  return json;
}

std::int64_t counter_in(const StateJson& json, const char* key) {
  const StateJson& value = json.at(key);
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > kLargestCounter) {
    support::fail("its '{}' is not a count", key);
  }
  return value.get<std::int64_t>();
}

Optimizer optimizer_in(const StateJson& json) {
  for (Optimizer optimizer : {Optimizer(Adam{}), Optimizer(AdamW{}), Optimizer(Sgd{})}) {
    if (json.at("optimizer") == optimizer_name(optimizer)) {
      for_each_setting(optimizer,
                       [&](const char* key, double& value) { json.at(key).get_to(value); });
      return optimizer;
    }
  }
  support::fail("its optimizer is unknown");
}

TrainingState state_in(const StateJson& json) {
  TrainingState state{.steps = counter_in(json, "steps"),
                      .rows_drawn = static_cast<std::uint64_t>(counter_in(json, "rows_drawn")),
                      .optimizer = optimizer_in(json),
                      .clip_grad_norm = json.at("clip_grad_norm").get<double>()};
  if (!json.at("seed").is_number_unsigned() || state.clip_grad_norm < 0) {
    support::fail("its seed or its clipping norm is out of range");
  }
  json.at("seed").get_to(state.seed);
  if (const StateJson& cosine = json.at("cosine"); !cosine.is_null()) {
    state.rate_schedule = CosineRate{.steps = counter_in(cosine, "steps"),
                                     .final_lr = cosine.at("final_lr").get<double>()};
  }
  if (json.contains("warmup")) {
    state.rate_schedule = nn::with_opening(
        state.rate_schedule, {counter_in(json, "warmup"), counter_in(json, "schedule_start")});
  }
  nn::require_valid(state.optimizer, state.rate_schedule);
  return state;
}

std::string member_prefix(const CheckpointFile& file, std::size_t member) {
  return file.ensemble ? fmt::format("member{}/", member) : "";
}

void put_tensors(TensorMap& from, const std::string& prefix, TensorMap& to) {
  for (auto& [name, tensor] : from) {
    to[prefix + name] = std::move(tensor);
  }
}

TensorMap take_tensors(TensorMap& from, const std::string& prefix) {
  TensorMap taken;
  auto entry = from.lower_bound(prefix);
  for (; entry != from.end() && entry->first.starts_with(prefix); entry = from.erase(entry)) {
    taken[entry->first.substr(prefix.size())] = std::move(entry->second);
  }
  return taken;
}

/// Files without `parameter_steps` still show which parameters were frozen throughout.
std::map<std::string, std::int64_t> parameter_steps_in(const StateJson& model,
                                                       const TrainingState& state) {
  std::map<std::string, std::int64_t> steps;
  if (const auto listed = model.find(kParameterStepsKey); listed != model.end()) {
    for (const auto& entry : listed->items()) {
      steps[entry.key()] = std::min(counter_in(*listed, entry.key().c_str()), state.steps);
    }
  } else if (state.moments.size() == 2) {
    for (const auto& [name, squares] : state.moments.back()) {
      const std::span<const std::byte> bytes = squares.bytes();
      if (std::count(bytes.begin(), bytes.end(), std::byte{0}) == std::ssize(bytes)) {
        steps[name] = 0;
      }
    }
  }
  return steps;
}

/// Throws InvalidArgument and the JSON library's errors.
CheckpointFile parse_checkpoint(const StateJson& json, Safetensors& contents) {
  CheckpointFile file{.ensemble = json.at("ensemble").get<bool>(),
                      .checksum = contents.metadata[kChecksumKey]};
  file.caller.position = {counter_in(json, "epoch"), counter_in(json, "row")};
  file.caller.extra = take_tensors(contents.tensors, kExtraPrefix);
  for (const StateJson& model : json.at("models")) {
    const std::string prefix = member_prefix(file, file.models.size());
    TrainingState& state = file.models.emplace_back(state_in(model));
    for (const std::string& moment : moment_names(state.optimizer)) {
      state.moments.push_back(
          take_tensors(contents.tensors, fmt::format("{}{}{}/", prefix, kMomentPrefix, moment)));
    }
    state.weights = take_tensors(contents.tensors, prefix);
    state.parameter_steps = parameter_steps_in(model, state);
  }
  if (file.models.empty() || (!file.ensemble && file.models.size() > 1) ||
      !contents.tensors.empty()) {
    support::fail("its list of models does not match its tensors");
  }
  std::erase_if(contents.metadata,
                [](const auto& entry) { return entry.first.starts_with(kOwnKeys); });
  file.caller.metadata = std::move(contents.metadata);
  return file;
}

bool has_own_key(const std::map<std::string, std::string>& metadata) {
  return std::any_of(metadata.begin(), metadata.end(),
                     [](const auto& entry) { return entry.first.starts_with(kOwnKeys); });
}

}  // namespace

bool is_checkpoint(const Safetensors& contents) {
  return has_own_key(contents.metadata);
}

Safetensors encode_checkpoint(CheckpointFile file) {
  const LoaderPosition& position = file.caller.position;
  if (has_own_key(file.caller.metadata)) {
    support::fail("metadata keys that start with '{}' are the format's own; rename them", kOwnKeys);
  }
  if (std::min(position.epoch, position.row) < 0 ||
      std::max(position.epoch, position.row) > kLargestCounter) {
    support::fail("row {} of epoch {} is no position; give a loader's", position.row,
                  position.epoch);
  }
  Safetensors contents{.metadata = std::move(file.caller.metadata)};
  put_tensors(file.caller.extra, kExtraPrefix, contents.tensors);
  StateJson json;
  json["ensemble"] = file.ensemble;
  json["epoch"] = position.epoch;
  json["row"] = position.row;
  for (std::size_t member = 0; member < file.models.size(); ++member) {
    TrainingState& state = file.models[member];
    StateJson& model = json["models"][member] = settings_json(state);
    model["steps"] = state.steps;
    model["rows_drawn"] = state.rows_drawn;
    model[kParameterStepsKey] = state.parameter_steps;
    for (const char* reserved : {kMomentPrefix, kExtraPrefix}) {
      if (!take_tensors(state.weights, reserved).empty()) {
        support::fail("names that start with '{}' are the format's own; rename the layer",
                      reserved);
      }
    }
    const std::string prefix = member_prefix(file, member);
    put_tensors(state.weights, prefix, contents.tensors);
    const std::vector<std::string> names = moment_names(state.optimizer);
    for (std::size_t moment = 0; moment < names.size(); ++moment) {
      put_tensors(state.moments[moment],
                  fmt::format("{}{}{}/", prefix, kMomentPrefix, names[moment]), contents.tensors);
    }
  }
  contents.metadata[kVersionKey] = kCheckpointVersion;
  contents.metadata[kStateKey] = json.dump();
  contents.metadata[kChecksumKey] = checksum_of(contents);
  return contents;
}

CheckpointFile decode_checkpoint(Safetensors contents, const std::string& path) {
  if (!is_checkpoint(contents)) {
    support::fail<DataError>(
        "'{}' is not a checkpoint: it has no optimizer state or step; start a new run from it with "
        "--weights or load_weights",
        path);
  }
  const auto version = contents.metadata.find(kVersionKey);
  if (version != contents.metadata.end() && version->second != kCheckpointVersion) {
    support::fail<DataError>(
        "'{}' is a checkpoint of version {}, and this release reads version {}; upgrade millrace",
        path, version->second, kCheckpointVersion);
  }
  const auto damaged = [&](const std::string& cause) {
    return DataError(fmt::format("'{}' is damaged: {}; copy it again, or use an earlier checkpoint",
                                 path, cause));
  };
  if (version == contents.metadata.end() ||
      contents.metadata[kChecksumKey] != checksum_of(contents)) {
    throw damaged("its checksum does not match its contents");
  }
  try {
    CheckpointFile file;
    support::read_json(contents.metadata[kStateKey],
                       [&](const StateJson& json) { file = parse_checkpoint(json, contents); });
    return file;
  } catch (const InvalidArgument& error) {
    throw damaged(error.what());
  }
}

std::vector<std::string> changed_settings(const TrainingState& stored, const TrainingState& own) {
  const StateJson before = settings_json(own);
  const StateJson after = settings_json(stored);
  std::vector<std::string> changes;
  for (const auto& setting : after.items()) {
    if (const StateJson& had = before.at(setting.key()); had != setting.value()) {
      changes.push_back(fmt::format("{} {} (the trainer had {})", setting.key(),
                                    setting.value().dump(), had.dump()));
    }
  }
  return changes;
}

}  // namespace millrace::training
