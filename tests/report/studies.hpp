#pragma once

#include <string>
#include <vector>

#include <gmock/gmock.h>

#include <millrace/models.hpp>
#include <millrace/report.hpp>

namespace millrace::test {

using ::testing::HasSubstr;
using ::testing::Not;

inline Study study_of_costs(const std::vector<PassCosts>& costs, const PlanOptions& options) {
  const Prediction prediction = predict(costs, options);
  return {.plan = prediction.plan,
          .predicted = prediction.timeline,
          .has_model = false,
          .remedies = find_remedies(costs, prediction)};
}

inline Study study_on_h100(const Model& model, PlanOptions options) {
  const Profile profile = Profile::of_gpu("h100");
  const Plan planned = plan(model, options);
  options = planned.options();
  options.split_before.clear();
  return {.plan = planned,
          .predicted = predict(planned, profile),
          .alternatives = tune(model, options, profile),
          .remedies = find_remedies(model, {planned, predict(planned, profile)}, profile)};
}

inline std::size_t occurrences(const std::string& text, const std::string& part) {
  std::size_t count = 0;
  for (std::size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

inline std::vector<SweepRun> small_sweep() {
  return {{RunKind::one_device, "1f1b", 1, 12, 3.0, 3.0},
          {RunKind::unpipelined, "1f1b", 2, 12, 4.0, 3.0},
          {RunKind::pipelined, "1f1b", 2, 1, {}, {}, "too few rows"},
          {RunKind::pipelined, "1f1b", 2, 3, 2.0, 2.2},
          {RunKind::pipelined, "1f1b", 2, 6, 2.5, 2.5}};
}

}  // namespace millrace::test
