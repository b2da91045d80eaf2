// Weights to and from a trainer and files, also those that other programs wrote.

#include <algorithm>

#include <millrace/checkpoint.hpp>
#include <millrace/safetensors.hpp>

#include "data/sharded_safetensors.hpp"
#include "nn/state.hpp"
#include "runtime/weights.hpp"
#include "support/text.hpp"
#include "train/agreement.hpp"
#include "train/checkpoint_file.hpp"
#include "train/trainer_impl.hpp"
#include "train/training_state.hpp"

namespace millrace {
namespace {

/// A name that lacks the prefix stays, unless the other form takes its place.
TensorMap stripped(TensorMap tensors, const std::string& prefix) {
  TensorMap renamed;
  for (auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) {
      renamed[name.substr(prefix.size())] = std::move(tensor);
    } else {
      renamed.emplace(name, std::move(tensor));
    }
  }
  return renamed;
}

/// What DistributedDataParallel and torch.compile put before all the names, in any order.
TensorMap without_wrappers(TensorMap tensors) {
  for (const char* wrapper : {"module.", "_orig_mod.", "module."}) {
    if (std::all_of(tensors.begin(), tensors.end(),
                    [&](const auto& entry) { return entry.first.starts_with(wrapper); })) {
      tensors = stripped(std::move(tensors), wrapper);
    }
  }
  return tensors;
}

/// The one under which the tensors have the most of the model's names, and at least half.
std::string prefix_of(const TensorMap& tensors, const nn::Network& network,
                      const WarningHandler& on_warning) {
  const auto own = nn::state_names(network);
  std::map<std::string_view, std::size_t> found{{"", 0}};
  for (const auto& entry : tensors) {
    const std::string_view name = entry.first;
    std::size_t start = 0;
    do {
      if (own.contains(name.substr(start))) {
        ++found[name.substr(0, start)];
      }
      start = name.find('.', start) + 1;
    } while (start != 0);
  }
  const auto fewer = [](const auto& a, const auto& b) { return a.second < b.second; };
  const auto best = std::max_element(found.begin(), found.end(), fewer);
  if (best->first.empty() || 2 * best->second < own.size()) {
    return {};
  }
  const auto rival = std::max_element(std::next(best), found.end(), fewer);
  if (rival != found.end() && rival->second == best->second) {
    support::fail<DataError>(
        "the model is there twice, under '{}' and '{}'; save one of them alone", best->first,
        rival->first);
  }
  support::tell(on_warning, "the weights' names are read without their prefix '{}'", best->first);
  return std::string(best->first);
}

/// Removes what lies beside the model, such as an epoch's number or a loss's weights. A tensor
/// under a name like the model's own stays, to be refused: ResNet-34 holds all of ResNet-18.
std::vector<std::string> remove_strays(TensorMap& tensors, const nn::Network& network) {
  const auto family = [](const std::string& name) {
    return name.substr(0, name.find_first_of(".0123456789"));
  };
  std::set<std::string> families;
  for (const std::string& name : nn::state_names(network)) {
    if (!tensors.contains(name) && !name.ends_with("num_batches_tracked")) {
      return {};  // They may be the missing ones, misnamed.
    }
    families.insert(family(name));
  }
  std::vector<std::string> strays;
  for (const auto& entry : tensors) {
    if (!families.contains(family(entry.first))) {
      strays.push_back(entry.first);
    }
  }
  for (const std::string& name : strays) {
    tensors.erase(name);
  }
  return strays;
}

StoredWeights read_wrapped_weights(const std::string& path, const WarningHandler& on_warning) {
  std::vector<std::string> foreign;
  Safetensors contents = data::read_sharded_tensors(path, foreign);
  if (!foreign.empty()) {
    support::tell(on_warning, "'{}' stores {}, which is left out: no layer takes that type", path,
                  support::join(foreign, 3));
  }
  StoredWeights stored;
  if (!training::is_checkpoint(contents)) {
    stored.models.push_back(std::move(contents.tensors));
    stored.metadata = std::move(contents.metadata);
    return stored;
  }
  training::CheckpointFile file = training::decode_checkpoint(std::move(contents), path);
  for (training::TrainingState& state : file.models) {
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
      support::fail("neither the model nor the weights have '{}' to skip; give a layer's name",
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

StoredWeights read_weights(const std::string& path, const WarningHandler& on_warning) {
  StoredWeights stored = read_wrapped_weights(path, on_warning);
  for (TensorMap& model : stored.models) {
    model = without_wrappers(std::move(model));
  }
  return stored;
}

TensorMap without_prefix(TensorMap tensors, const Model& model, const WarningHandler& on_warning) {
  const std::string prefix = prefix_of(tensors, model.network(), on_warning);
  return stripped(std::move(tensors), prefix);
}

TensorMap Trainer::weights() {
  impl_->executor.synchronize();
  TensorMap state = runtime::read_parameters(impl_->resources, &planning::StageLayout::weights);
  state.merge(runtime::read_statistics(impl_->resources));
  impl_->add_counters(state, false);
  return state;
}

void Trainer::Impl::add_counters(TensorMap& state, bool of_all_stages) {
  for (const int index : program.graph.layers) {
    const nn::Node& node = program.network.nodes[index];
    if (node.signature().counts_batches && (of_all_stages || holds(index))) {
      const std::string name = nn::counter_name(node);
      state[name] = Tensor(DType::int64, {});
      state[name].values<std::int64_t>()[0] =
          counters[name] + (node.takes_statistics() ? runs_since_set : 0);
    }
  }
}

TensorMap Trainer::gradients() {
  impl_->require_gradients("gradients");
  const double scale = gradient_scale();
  impl_->executor.synchronize();
  runtime::gather_gradient_shares(impl_->resources);
  TensorMap sums = runtime::read_parameters(impl_->resources, &planning::StageLayout::gradients);
  for (const nn::Node& node : impl_->program.network.nodes) {
    for (std::size_t i = 0; i < node.groups.size(); ++i) {
      if (node.groups[i] == nn::kFrozen) {
        sums.erase(nn::state_name(node, node.signature().parameters[i]));
      }
    }
  }
  for (auto& entry : sums) {
    for (float& value : entry.second.values<float>()) {
      value *= static_cast<float>(scale);
    }
  }
  return sums;
}

void Trainer::Impl::set_weights(const TensorMap& weights) {
  nn::require_state_fits(program.network, weights);
  executor.synchronize();
  training::require_same_weights(weights, options.processes);
  runtime::write_weights(resources, weights);
  runs_since_set = 0;
  for (const int index : program.graph.layers) {
    const nn::Node& node = program.network.nodes[index];
    if (node.signature().counts_batches) {
      const auto given = weights.find(nn::counter_name(node));
      const bool usable = given != weights.end() && given->second.dtype() == DType::int64 &&
                          element_count(given->second.shape()) == 1;
      counters[nn::counter_name(node)] = usable ? given->second.values<std::int64_t>()[0] : 0;
    }
  }
}

void Trainer::set_weights(const TensorMap& weights, const LoadOptions& options) {
  const nn::Network& network = plan().program().network;
  const WarningHandler& on_warning = impl_->options.on_warning;
  TensorMap adapted = stripped(weights, prefix_of(weights, network, on_warning));
  if (!options.skip.empty()) {
    skip_tensors(options.skip, nn::initial_state(network, impl_->options.seed), adapted);
  }
  if (const std::vector<std::string> strays = remove_strays(adapted, network); !strays.empty()) {
    support::tell(on_warning, "the weights also hold {}, which the model has no place for",
                  support::join(strays, 5));
  }
  impl_->set_weights(adapted);
}

void Trainer::load_weights(const std::string& path, const LoadOptions& options) {
  const StoredWeights stored = read_wrapped_weights(path, impl_->options.on_warning);
  if (stored.models.size() > 1) {
    support::fail<DataError>(
        "'{}' holds an ensemble of {}; take one of its models from read_weights", path,
        stored.models.size());
  }
  try {
    set_weights(stored.models.front(), options);
  } catch (const DataError& error) {
    support::fail<DataError>("{}: {}", path, error.what());
  }
}

void Trainer::save_weights(const std::string& path,
                           const std::map<std::string, std::string>& metadata) {
  const Safetensors file{training::whole_weights(*this), metadata};
  if (impl_->options.processes.rank() != 0) {
    return;
  }
  training::require_finite(file.tensors, "", steps(), path);
  write_safetensors(path, file);
}

}  // namespace millrace
