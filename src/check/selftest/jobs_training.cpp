// Jobs of the losses and the optimizers.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include <fmt/core.h>

#include "check/selftest/jobs.hpp"

namespace millrace::checks {
namespace {

/// Every second label is at the prediction's last largest output, which a tie makes wrong.
Values draw_labels(const LossCase& entry, const Values& prediction) {
  Values labels = integers("labels", entry.rows * entry.positions, entry.outputs);
  for (std::int64_t i = 1; i < std::ssize(labels); i += 2) {
    const auto last = prediction.rend() - (i + 1) * entry.outputs;
    const auto largest = std::max_element(last, last + entry.outputs);
    labels[i] = static_cast<double>(entry.outputs - 1 - (largest - last));
  }
  return labels;
}

void unpack_scores(Buffers& outputs) {
  const Values words = outputs.extract("scores").mapped().values;
  Buffer& loss = outputs["loss"] = {Role::output, DType::float32, {}};
  Buffer& correct = outputs["correct"] = {Role::output, DType::int32, {}};
  for (std::size_t i = 0; i < words.size(); i += 2) {
    loss.values.push_back(std::bit_cast<float>(static_cast<std::int32_t>(words[i])));
    correct.values.push_back(words[i + 1]);
  }
}

/// Adds the slices, and returns the length of the flat buffers that they divide.
std::int64_t fill_slices(Job& job, const std::vector<core::ParameterSlice>& slices) {
  job.structs("slices", std::as_bytes(std::span(slices)));
  return slices.back().offset + slices.back().count;
}

core::UpdateScalars scalars_of(const UpdateCase& entry) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  core::UpdateScalars scalars{.gradient_scale = narrow(1 / entry.rows),
                              .max_norm = narrow(entry.max_norm),
                              .beta1 = narrow(entry.beta1),
                              .beta2 = narrow(entry.beta2),
                              .one_minus_beta1 = narrow(1 - entry.beta1),
                              .one_minus_beta2 = narrow(1 - entry.beta2),
                              .epsilon = narrow(entry.epsilon)};
  for (int cohort = 0; cohort < core::kMaxCohorts; ++cohort) {
    const int step = entry.step_of(cohort);
    scalars.cohorts[cohort] = {narrow(1 - std::pow(entry.beta1, step)),
                               narrow(std::sqrt(1 - std::pow(entry.beta2, step)))};
  }
  for (int group = 0; group < core::kMaxParameterGroups; ++group) {
    scalars.groups[group] = {narrow(entry.learning_rate(group)), narrow(entry.decay(group))};
  }
  return scalars;
}

void fill_optimizer_state(Job& job, const UpdateCase& entry, std::int64_t count) {
  const double history = entry.step > 1 ? 1 : 0;
  job.floats("weights", Role::updated, count);
  if (job.precision == Precision::bf16) {
    job.set("rounded_weights", Role::updated, DType::bfloat16, job.values("weights"));
  }
  if (entry.beta1 > 0) {
    job.floats("first_moment", Role::updated, count, 0, history / 8);
  }
  if (entry.kind != core::OptimizerKind::sgd) {
    job.floats("second_moment", Role::updated, count, history / 1024, history / 8192);
  }
}

}  // namespace

void fill(Job& job, const LossCase& entry) {
  const std::int64_t count = entry.rows * entry.positions * entry.outputs;
  const bool targets = entry.kind == LossKind::mse_on_targets;
  job.detail = fmt::format("{}x{}x{}{}{}", entry.rows, entry.positions, entry.outputs,
                           option(targets, "float targets"), option(entry.ties, "ties"));
  job.tolerance = kShortSum;
  job.input("prediction", count, 0, 1.5);
  if (entry.ties) {
    for (double& value : job.values("prediction")) {
      value = value > 1 ? 101 : value > -1 ? 100 : 99;
    }
  }
  if (targets) {
    job.floats("targets", Role::input, count);
  } else {
    job.set("labels", Role::input, DType::int64, draw_labels(entry, job.values("prediction")));
  }
  job.output("scores", entry.rows * 2, DType::int32);
  job.output("gradient", count);
  job.unpack = unpack_scores;
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    const core::LossPass args{.rows = entry.rows,
                              .positions = entry.positions,
                              .outputs = entry.outputs,
                              .weight = entry.weight,
                              .prediction = at.get("prediction"),
                              .labels = at.get<std::int64_t>("labels"),
                              .targets = at.get<float>("targets"),
                              .scores = at.get<core::RowScore>("scores"),
                              .gradient = at.get("gradient")};
    if (entry.kind == LossKind::cross_entropy) {
      ops.cross_entropy(args);
    } else {
      ops.mse(args);
    }
  };
}

void fill(Job& job, const SquaresCase& entry) {
  const std::int64_t slice_count = std::ssize(entry.slices);
  job.detail = fmt::format("{} slices", slice_count);
  job.tolerance = kFewOperations;
  job.floats("gradients", Role::input, fill_slices(job, entry.slices));
  // The sums start at entry 1, which has the least alignment that is allowed.
  job.set("sums", Role::updated, DType::float64, normal("sums", 1 + slice_count, 0, 100));
  job.launch = [slice_count](core::Ops& ops, const Addresses& at) {
    ops.slice_squares(slice_count, at.get<core::ParameterSlice>("slices"),
                      at.get<float>("gradients"), at.get<double>("sums") + 1);
  };
}

void fill(Job& job, const TotalCase& entry) {
  job.detail = fmt::format("{} values", entry.count);
  job.tolerance = 128 * 0x1p-53;
  job.set("values", Role::input, DType::float64, normal("values", entry.count, 3.1, 0.7));
  job.output("total", 1, DType::float64);
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.sum(entry.count, at.get<double>("values"), at.get<double>("total"));
  };
}

void fill(Job& job, const UpdateCase& entry) {
  constexpr const char* kNames[] = {"SGD", "Adam", "AdamW"};
  job.detail = fmt::format("{}, {} slices, beta1 {}, decay {}, max norm {}, step {}",
                           kNames[static_cast<int>(entry.kind)], entry.slices.size(), entry.beta1,
                           entry.weight_decay, entry.max_norm, entry.step);
  job.tolerance = kShortSum;
  const std::int64_t count = fill_slices(job, entry.slices);
  fill_optimizer_state(job, entry, count);
  job.set("gradients", Role::updated, DType::float32,
          normal(fmt::format("gradients {}", entry.step), count));

  double squared_norm = entry.max_norm > 0 ? 0 : std::numeric_limits<double>::quiet_NaN();
  for (const double gradient : job.values("gradients")) {
    squared_norm += gradient * gradient;
  }
  job.set("squared_norm", Role::input, DType::float64, {squared_norm});
  const core::UpdateScalars scalars = scalars_of(entry);
  job.structs("scalars", std::as_bytes(std::span(&scalars, 1)));
  job.set("not_finite", Role::updated, DType::int32, {0});
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.update({.kind = entry.kind,
                .slice_count = std::ssize(entry.slices),
                .slices = at.get<core::ParameterSlice>("slices"),
                .scalars = at.get<core::UpdateScalars>("scalars"),
                .squared_norm = at.get<double>("squared_norm"),
                .weights = at.get<float>("weights"),
                .gradients = at.get<float>("gradients"),
                .first_moment = at.get<float>("first_moment"),
                .second_moment = at.get<float>("second_moment"),
                .rounded_weights = at.get("rounded_weights"),
                .not_finite = at.get<std::int32_t>("not_finite")});
  };
}

}  // namespace millrace::checks
