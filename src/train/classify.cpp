#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <span>

#include <millrace/classifier.hpp>

#include "support/printable.hpp"
#include "support/table.hpp"
#include "support/text.hpp"
#include "train/stepper.hpp"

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

  /// Empty if the row was read.
  [[nodiscard]] std::string problem_of(std::int64_t row) const {
    const std::lock_guard lock(mutex_);
    return problems_.contains(row) ? problems_.at(row) : "";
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
  const LoaderOptions loading = training::fitted_loader(options.loader, members, Purpose::evaluate);
  Loader loader(rows, loading);
  const support::Stopwatch clock;
  Predictions result;
  std::int64_t row = 0;
  std::int64_t batches = 0;
  for (const Batch& batch : loader) {
    std::vector<Tensor> logits;
    logits.reserve(members.size());
    for (int member = 0; member < members.size(); ++member) {
      logits.push_back(std::move(members[member].predict(batch).at("logits")));
    }
    for (std::int64_t place = 0; place < logits[0].shape()[0]; ++place, ++row) {
      const std::string file = images->file_of(row);
      const std::vector<double> probabilities = mean_softmax(logits, place);
      std::string problem = rows->problem_of(row);
      if (problem.empty() && probabilities.empty()) {
        problem =
            fmt::format("the logits of '{}' are not finite; look for NaN in the weights", file);
      }
      if (problem.empty()) {
        result.images.push_back(likeliest(file, probabilities, classifier.description.class_names));
      } else {
        result.failures.push_back({file, problem});
      }
    }
    if (options.on_progress) {
      options.on_progress({.purpose = Purpose::evaluate,
                           .step = ++batches,
                           .steps = loader.batches_per_epoch(),
                           .rows = row,
                           .seconds = clock.seconds(),
                           .loss = NAN});
    }
  }
  if (result.images.empty()) {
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
