#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <span>
#include <sstream>

#include <millrace/classifier.hpp>

#include "support/printable.hpp"
#include "support/table.hpp"
#include "support/text.hpp"
#include "train/evaluation.hpp"
#include "train/stepper.hpp"
#include "train/trainer_impl.hpp"

namespace millrace {
namespace {

/// Gives zeros for a row that cannot be read, so that the others keep their places.
class ForgivingRows final : public Dataset {
 public:
  explicit ForgivingRows(std::shared_ptr<const Dataset> rows) : rows_(std::move(rows)) {}

  [[nodiscard]] std::int64_t rows() const override { return rows_->rows(); }
  [[nodiscard]] std::vector<Field> fields() const override { return rows_->fields(); }

  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    try {
      rows_->read(request, destinations);
    } catch (const DataError& error) {
      for (const std::span<std::byte> destination : destinations) {
        std::fill(destination.begin(), destination.end(), std::byte{0});
      }
      const std::lock_guard lock(mutex_);
      problems_[request.row] = error.what();
    }
  }

  /// Why each row so far could not be read, in any of the processes. Joint.
  [[nodiscard]] std::map<std::int64_t, std::string> problems(const Processes& processes) const {
    const std::lock_guard lock(mutex_);
    std::string own;
    for (const auto& [row, problem] : problems_) {
      own += fmt::format("{} {}{}", row, problem, '\0');
    }
    std::map<std::int64_t, std::string> all;
    for (const std::string& text : processes.all_gather(own)) {
      std::istringstream lines(text);
      for (std::int64_t row = 0; lines >> row;) {
        std::getline(lines.ignore(), all[row], '\0');
      }
    }
    return all;
  }

 private:
  std::shared_ptr<const Dataset> rows_;
  mutable std::mutex mutex_;
  mutable std::map<std::int64_t, std::string> problems_;
};

/// The members' mean softmax of one row. Empty if a logit is not finite.
std::vector<double> mean_softmax(const std::vector<Tensor>& members, std::int64_t row) {
  const std::int64_t classes = members[0].shape().back();
  std::vector<double> mean(classes, 0);
  for (const Tensor& member : members) {
    const std::span<const float> logits = member.values<float>().subspan(row * classes, classes);
    if (!std::all_of(logits.begin(), logits.end(), [](float x) { return std::isfinite(x); })) {
      return {};
    }
    const double largest = *std::max_element(logits.begin(), logits.end());
    double total = 0;
    for (const float logit : logits) {
      total += std::exp(logit - largest);
    }
    for (std::int64_t i = 0; i < classes; ++i) {
      mean[i] += std::exp(logits[i] - largest) / total / static_cast<double>(members.size());
    }
  }
  return mean;
}

/// Of each member. With several processes, only rank 0 gets any.
std::vector<Tensor> logits_of(Members members, const Batch& batch, const Processes& processes) {
  std::vector<Tensor> logits;
  for (int member = 0; member < members.size(); ++member) {
    TensorMap outputs =
        processes.size() > 1
            ? training::evaluate_shards(members[member].impl().executor, batch, false).outputs
            : members[member].predict(batch);
    if (processes.rank() == 0) {
      logits.push_back(std::move(outputs.at("logits")));
    }
  }
  return logits;
}

ImageClass likeliest(const std::string& file, const std::vector<double>& probabilities,
                     const std::vector<std::string>& names) {
  const auto best = std::max_element(probabilities.begin(), probabilities.end());
  const std::int64_t index = best - probabilities.begin();
  return {file, index < std::ssize(names) ? names[index] : std::to_string(index), index, *best};
}

}  // namespace

Predictions classify(Members members, const Classifier& classifier,
                     const ClassifyOptions& options) {
  const std::shared_ptr<const Dataset>& images = classifier.data.train;
  if (!images) {
    support::fail("there are no images to classify; get the Classifier from open_classifier");
  }
  const auto rows = std::make_shared<ForgivingRows>(images);
  const Processes processes = training::start_evaluating(members, options.joint);
  if (processes.size() > 1) {
    processes.require_same({{"the images", images->fingerprint()}});
  }
  const LoaderOptions loading =
      training::fitted_loader(options.loader, members, Purpose::evaluate, processes);
  Loader loader(rows, loading);
  const support::Stopwatch clock;
  std::vector<std::optional<ImageClass>> classes;  // None where the logits are not finite.
  for (std::int64_t batches = 1; batches <= loader.batches_per_epoch(); ++batches) {
    const std::vector<Tensor> logits =
        logits_of(members, training::next_together(loader, processes), processes);
    for (std::int64_t place = 0; !logits.empty() && place < logits[0].shape()[0]; ++place) {
      const std::vector<double> probabilities = mean_softmax(logits, place);
      classes.push_back(
          probabilities.empty()
              ? std::nullopt
              : std::optional(likeliest(images->file_of(std::ssize(classes)), probabilities,
                                        classifier.description.class_names)));
    }
    if (options.on_progress) {
      options.on_progress({.purpose = Purpose::evaluate,
                           .step = batches,
                           .steps = loader.batches_per_epoch(),
                           .rows = std::ssize(classes),
                           .seconds = clock.seconds(),
                           .loss = NAN});
    }
  }
  const std::map<std::int64_t, std::string> problems = rows->problems(processes);
  Predictions result;
  for (std::int64_t row = 0; row < std::ssize(classes); ++row) {
    const std::string file = images->file_of(row);
    if (problems.contains(row)) {
      result.failures.push_back({file, problems.at(row)});
    } else if (std::optional<ImageClass>& found = classes[row]) {
      result.images.push_back(std::move(*found));
    } else {
      result.failures.push_back(
          {file,
           fmt::format("the logits of '{}' are not finite; look for NaN in the weights", file)});
    }
  }
  if (processes.rank() == 0 && result.images.empty()) {
    support::fail<DataError>("no image could be classified: {}",
                             support::printable(result.failures.at(0).problem));
  }
  for (const FailedImage& failure : result.failures) {
    support::tell(loading.on_warning, "{}", support::printable(failure.problem));
  }
  return result;
}

std::string to_csv(const Predictions& predictions) {
  std::string csv = "file,class,probability\n";
  for (const ImageClass& image : predictions.images) {
    csv += fmt::format("{},{},{}\n", support::csv_text(image.file),
                       support::csv_text(image.class_name), image.probability);
  }
  return csv;
}

}  // namespace millrace
