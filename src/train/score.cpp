#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "support/text.hpp"
#include "train/agreement.hpp"
#include "train/evaluation.hpp"
#include "train/stepper.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {
namespace {

/// Copies a batch's outputs to their rows, from `all.rows` on, of tensors with `rows` rows.
void keep_outputs(const Evaluation& part, std::int64_t rows, Evaluation& all) {
  for (const auto& [name, tensor] : part.outputs) {
    Shape shape = tensor.shape();
    shape[0] = rows;
    Tensor& whole = all.outputs.try_emplace(name, tensor.dtype(), shape).first->second;
    const std::int64_t row_bytes = std::ssize(tensor.bytes()) / part.rows;
    std::copy(tensor.bytes().begin(), tensor.bytes().end(),
              whole.bytes().begin() + all.rows * row_bytes);
  }
}

/// Each term is the mean over its own targets, so that the batches do not matter. `owner` starts
/// the message if the loss is not finite.
void add_batch(const Evaluation& part, const std::string& owner, Evaluation& all) {
  if (!std::isfinite(part.loss)) {
    support::fail<Error>(
        "{}the loss of rows {} to {} is not finite; look for NaN or huge values in those rows and "
        "in the weights",
        owner, all.rows, all.rows + part.rows - 1);
  }
  if (part.correct_in_top5) {
    all.correct_in_top5 = all.correct_in_top5.value_or(0) + *part.correct_in_top5;
  }
  all.rows += part.rows;
  all.correct += part.correct;
  all.total += part.total;
  all.terms.resize(part.terms.size());
  all.loss = 0;
  for (std::size_t i = 0; i < all.terms.size(); ++i) {
    LossTerm& mean = all.terms[i];
    const LossTerm& own = part.terms[i];
    mean.targets += own.targets;
    if (own.targets > 0) {
      mean.loss += (own.loss - mean.loss) *
                   (static_cast<double>(own.targets) / static_cast<double>(mean.targets));
    }
    all.loss += mean.loss;
  }
}

/// `kept_rows` is the size of the outputs, or 0 if they are not kept.
void add_parts(const EnsembleEvaluation& part, std::int64_t kept_rows, Scores& all) {
  if (part.average.rows == 0) {
    return;
  }
  for (std::size_t member = 0; member < part.members.size(); ++member) {
    add_batch(part.members[member], fmt::format("member {}: ", member), all.members[member]);
  }
  if (kept_rows > 0) {
    keep_outputs(part.average, kept_rows, all);
  }
  add_batch(part.average, "", all);
}

nlohmann::ordered_json evaluation_json(const Evaluation& evaluation) {
  const std::optional<double> top5 = evaluation.top5();
  return {{"correct", evaluation.correct},
          {"total", evaluation.total},
          {"accuracy", evaluation.accuracy()},
          {"top5", top5 ? nlohmann::ordered_json(*top5) : nlohmann::ordered_json()},
          {"loss", evaluation.loss}};
}

}  // namespace

Scores score(Members members, const std::shared_ptr<const Dataset>& data,
             const ScoreOptions& options) {
  if (!data) {
    support::fail("there is no data to score; Splits::test is null if the data has no test split");
  }
  const Processes processes = training::start_evaluating(members, options.joint);
  if (processes.size() > 1) {
    training::require_same_loading(members, *data, options.loader);
  }
  Loader loader(data,
                training::fitted_loader(options.loader, members, Purpose::evaluate, processes));
  Ensemble* const ensemble = members.ensemble();
  Scores all;
  all.members.resize(ensemble != nullptr ? ensemble->size() : 0);
  const support::Stopwatch clock;
  for (std::int64_t batches = 1; batches <= loader.batches_per_epoch(); ++batches) {
    const Batch& batch = training::next_together(loader, processes);
    const EnsembleEvaluation part =
        ensemble != nullptr    ? ensemble->evaluate(batch)
        : processes.size() > 1 ? EnsembleEvaluation{.average = training::evaluate_shards(
                                                        members[0].impl().executor, batch, true)}
                               : EnsembleEvaluation{.average = members[0].evaluate(batch)};
    training::fail_together(processes, 0,
                            [&] { add_parts(part, options.keep_outputs ? data->rows() : 0, all); });
    if (options.on_progress) {
      options.on_progress({.purpose = Purpose::evaluate,
                           .step = batches,
                           .steps = loader.batches_per_epoch(),
                           .rows = all.rows,
                           .seconds = clock.seconds(),
                           .loss = all.loss});
    }
  }
  training::fail_together(processes, 0, [&] {
    if (processes.rank() == 0 && all.rows == 0) {
      support::fail<DataError>("none of the {} rows could be read", data->rows());
    }
  });
  if (processes.rank() == 0 && all.rows < data->rows()) {
    support::tell(members[0].impl().options.on_warning,
                  "{} of {} could not be read, and the score{} them out",
                  support::counted(data->rows() - all.rows, "row"), data->rows(),
                  options.keep_outputs ? " and the outputs leave" : " leaves");
    for (auto& [name, tensor] : all.outputs) {
      tensor = Tensor(tensor.view().slice(0, all.rows));
    }
  }
  return all;
}

std::string to_json(const Scores& scores) {
  nlohmann::ordered_json json = evaluation_json(scores);
  for (const Evaluation& member : scores.members) {
    json["members"].push_back(evaluation_json(member));
  }
  return json.dump();
}

}  // namespace millrace
