#include "cli/score.hpp"

#include <algorithm>
#include <cmath>

#include "cli/interrupt.hpp"
#include "cli/text.hpp"

namespace millrace::cli {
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

double accuracy_of(const Evaluation& evaluation) {
  return static_cast<double>(evaluation.correct) / static_cast<double>(evaluation.total);
}

}  // namespace

Evaluation score(const Job& job, Trainer& trainer, const std::shared_ptr<const Dataset>& rows,
                 Outputs outputs, Console& console) {
  Loader loader(rows, loader_options(job, Purpose::evaluate, console));
  Progress progress(console, "evaluation batch", loader.batches_per_epoch());
  Evaluation all;
  for (const Batch& batch : loader) {
    stop_if_interrupted();
    const Evaluation part = trainer.evaluate(batch);
    if (!std::isfinite(part.loss)) {
      throw Error(
          fmt::format("the loss of rows {} to {} is not finite; look for NaN or huge "
                      "values in those rows and in the weights",
                      all.rows, all.rows + part.rows - 1));
    }
    if (outputs == Outputs::keep) {
      keep_outputs(part, rows->rows(), all);
    }
    all.rows += part.rows;
    all.correct += part.correct;
    all.total += part.total;
    all.loss += part.loss * static_cast<double>(part.rows);
    progress.advance(part.rows, all.loss / static_cast<double>(all.rows));
  }
  if (all.rows < rows->rows()) {
    console.warn(fmt::format("{} of {} could not be read, and the score{} them out",
                             counted(rows->rows() - all.rows, "row"), rows->rows(),
                             outputs == Outputs::keep ? " and the logits leave" : " leaves"));
    for (auto& [name, tensor] : all.outputs) {
      tensor = Tensor(tensor.view().slice(0, all.rows));
    }
  }
  all.loss /= static_cast<double>(all.rows);
  return all;
}

Json score_json(const Evaluation& evaluation) {
  Json json;
  json["correct"] = evaluation.correct;
  json["total"] = evaluation.total;
  json["accuracy"] = accuracy_of(evaluation);
  json["loss"] = evaluation.loss;
  return json;
}

std::string score_text(const Evaluation& evaluation) {
  return fmt::format("accuracy {:.2f}% ({} of {}), loss {:.4f}\n", 100 * accuracy_of(evaluation),
                     evaluation.correct, evaluation.total, evaluation.loss);
}

}  // namespace millrace::cli
