// Weights from and to files, also those that other programs wrote.

#include <algorithm>

#include <millrace/checkpoint.hpp>
#include <millrace/safetensors.hpp>

#include "core/text.hpp"
#include "nn/state.hpp"
#include "runtime/checkpoint_file.hpp"
#include "runtime/engine.hpp"

namespace millrace {
namespace {

/// What DistributedDataParallel and torch.compile put before all the names, in any order, and
/// `is_own` does not claim for the model. It is given a name without the prefix so far.
template <typename IsOwn>
std::size_t wrapper_length(const TensorMap& tensors, IsOwn is_own) {
  std::string prefix;
  const auto wraps = [&](const char* wrapper) {
    const bool all = std::all_of(tensors.begin(), tensors.end(), [&](const auto& entry) {
      return entry.first.starts_with(prefix + wrapper) &&
             !is_own(entry.first.substr(prefix.size()));
    });
    prefix += all ? wrapper : "";
    return all;
  };
  for (bool found = !tensors.empty(); found;) {
    found = wraps("module.") || wraps("_orig_mod.");
  }
  return prefix.size();
}

TensorMap without_prefix(TensorMap tensors, std::size_t length) {
  TensorMap renamed;
  for (auto& [name, tensor] : tensors) {
    renamed[name.substr(length)] = std::move(tensor);
  }
  return renamed;
}

StoredWeights read_wrapped_weights(const std::string& path) {
  Safetensors contents = read_safetensors(path);
  StoredWeights stored;
  if (!runtime::is_checkpoint(contents)) {
    stored.models.push_back(std::move(contents.tensors));
    stored.metadata = std::move(contents.metadata);
    return stored;
  }
  runtime::CheckpointFile file = runtime::decode_checkpoint(std::move(contents), path);
  for (runtime::TrainingState& state : file.models) {
    stored.models.push_back(std::move(state.weights));
  }
  stored.metadata = std::move(file.caller.metadata);
  return stored;
}

void skip_tensors(const std::vector<std::string>& patterns, const TensorMap& initial,
                  TensorMap& weights) {
  for (const std::string& pattern : patterns) {
    const auto is_named = [&](const auto& entry) { return nn::name_matches(pattern, entry.first); };
    if (std::none_of(initial.begin(), initial.end(), is_named) &&
        std::none_of(weights.begin(), weights.end(), is_named)) {
      core::fail("neither the model nor the weights have '{}' to skip; give a layer's name",
                 pattern);
    }
  }
  const auto is_skipped = [&](const auto& entry) {
    return std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
      return nn::name_matches(pattern, entry.first);
    });
  };
  std::erase_if(weights, is_skipped);
  std::copy_if(initial.begin(), initial.end(), std::inserter(weights, weights.end()), is_skipped);
}

}  // namespace

StoredWeights read_weights(const std::string& path) {
  StoredWeights stored = read_wrapped_weights(path);
  for (TensorMap& model : stored.models) {
    const std::size_t length = wrapper_length(model, [](const std::string&) { return false; });
    model = without_prefix(std::move(model), length);
  }
  return stored;
}

void Trainer::set_weights(const TensorMap& weights, const LoadOptions& options) {
  const nn::Network& network = plan().program().network;
  const std::size_t length = wrapper_length(weights, [&](const std::string& name) {
    return std::any_of(network.nodes.begin(), network.nodes.end(), [&](const nn::Node& node) {
      return node.name == name.substr(0, name.rfind('.'));
    });
  });
  if (length == 0 && options.skip.empty()) {
    engine_->set_weights(weights);
    return;
  }
  TensorMap adapted = without_prefix(weights, length);
  if (!options.skip.empty()) {
    skip_tensors(options.skip, nn::initial_state(network, engine_->options().seed), adapted);
  }
  engine_->set_weights(adapted);
}

void Trainer::load_weights(const std::string& path, const LoadOptions& options) {
  const StoredWeights stored = read_wrapped_weights(path);
  if (stored.models.size() > 1) {
    core::fail<DataError>("'{}' holds an ensemble of {}; take one of its models from read_weights",
                          path, stored.models.size());
  }
  try {
    set_weights(stored.models.front(), options);
  } catch (const DataError& error) {
    core::fail<DataError>("{}: {}", path, error.what());
  }
}

void Trainer::save_weights(const std::string& path,
                           const std::map<std::string, std::string>& metadata) {
  if (engine_->options().processes.rank() != 0) {
    return;
  }
  const Safetensors file{weights(), metadata};
  runtime::require_finite(file.tensors, "", steps(), path);
  write_safetensors(path, file);
}

}  // namespace millrace
