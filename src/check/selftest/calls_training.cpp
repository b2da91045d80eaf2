// Calls of the losses and the optimizers.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include <fmt/core.h>

#include "check/selftest/calls.hpp"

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
  for (std::int64_t i = 0; entry.ignored_label && i < std::ssize(labels); ++i) {
    if (i % 3 == 2 || i / entry.positions == 1) {
      labels[i] = static_cast<double>(*entry.ignored_label);
    }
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
std::int64_t fill_slices(Call& call, const std::vector<core::ParameterSlice>& slices) {
  call.structs("slices", std::as_bytes(std::span(slices)));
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

void fill_optimizer_state(Call& call, const UpdateCase& entry, std::int64_t count) {
  const double history = entry.step > 1 ? 1 : 0;
  call.floats("weights", Role::updated, count);
  if (call.precision == Precision::bf16) {
    call.set("rounded_weights", Role::updated, DType::bfloat16, call.values("weights"));
  }
  if (entry.beta1 > 0) {
    call.floats("first_moment", Role::updated, count, 0, history / 8);
  }
  if (entry.kind != core::OptimizerKind::sgd) {
    call.floats("second_moment", Role::updated, count, history / 1024, history / 8192);
  }
}

}  // namespace

void fill(Call& call, const LossCase& entry) {
  const std::int64_t count = entry.rows * entry.positions * entry.outputs;
  const bool targets = entry.kind == LossKind::mse_on_targets;
  call.detail = fmt::format("{}x{}x{}{}{}{}{}", entry.rows, entry.positions, entry.outputs,
                            option(targets, "float targets"), option(entry.ties, "ties"),
                            option(entry.smoothing > 0, "smoothed"),
                            option(entry.ignored_label.has_value(), "ignored labels"));
  call.tolerance = kShortSum;
  call.input("prediction", count, 0, 1.5);
  if (entry.ties) {
    for (double& value : call.values("prediction")) {
      value = value > 1 ? 101 : value > -1 ? 100 : 99;
    }
  }
  if (targets) {
    call.floats("targets", Role::input, count);
  } else {
    call.set("labels", Role::input, DType::int64, draw_labels(entry, call.values("prediction")));
  }
  if (entry.ignored_label) {
    call.floats("row_scales", Role::input, entry.rows, 1.5, 0.1);
  }
  call.output("scores", entry.rows * 2, DType::int32);
  call.output("gradient", count);
  call.unpack = unpack_scores;
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    const core::LossOperands args{.rows = entry.rows,
                                  .positions = entry.positions,
                                  .outputs = entry.outputs,
                                  .weight = entry.weight,
                                  .prediction = at("prediction"),
                                  .labels = at("labels"),
                                  .targets = at("targets"),
                                  .scores = at("scores"),
                                  .gradient = at("gradient"),
                                  .smoothing = entry.smoothing,
                                  .row_scales = at("row_scales"),
                                  .ignored_label = entry.ignored_label.value_or(0)};
    if (entry.kind == LossKind::cross_entropy) {
      ops.run(core::CrossEntropy{args});
    } else {
      ops.run(core::MeanSquaredError{args});
    }
  };
}

void fill(Call& call, const SquaresCase& entry) {
  const std::int64_t slice_count = std::ssize(entry.slices);
  call.detail = fmt::format("{} slices", slice_count);
  call.tolerance = kFewOperations;
  call.floats("gradients", Role::input, fill_slices(call, entry.slices));
  // The sums start at entry 1, which has the least alignment that is allowed.
  call.set("sums", Role::updated, DType::float64, normal("sums", 1 + slice_count, 0, 100));
  call.launch = [slice_count](core::Ops& ops, const Addresses& at) {
    ops.run(core::SliceSquares{slice_count, at("slices"), at("gradients"),
                               static_cast<double*>(at("sums")) + 1});
  };
}

void fill(Call& call, const TotalCase& entry) {
  call.detail = fmt::format("{} values", entry.count);
  call.tolerance = 128 * 0x1p-53;
  call.set("values", Role::input, DType::float64, normal("values", entry.count, 3.1, 0.7));
  call.output("total", 1, DType::float64);
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::Sum{entry.count, at("values"), at("total")});
  };
}

void fill(Call& call, const UpdateCase& entry) {
  constexpr const char* kNames[] = {"SGD", "Adam", "AdamW"};
  call.detail = fmt::format("{}, {} slices, beta1 {}, decay {}, max norm {}, step {}",
                            kNames[static_cast<int>(entry.kind)], entry.slices.size(), entry.beta1,
                            entry.weight_decay, entry.max_norm, entry.step);
  call.tolerance = kShortSum;
  const std::int64_t count = fill_slices(call, entry.slices);
  fill_optimizer_state(call, entry, count);
  call.set("gradients", Role::updated, DType::float32,
           normal(fmt::format("gradients {}", entry.step), count));

  double squared_norm = entry.max_norm > 0 ? 0 : std::numeric_limits<double>::quiet_NaN();
  for (const double gradient : call.values("gradients")) {
    squared_norm += gradient * gradient;
  }
  call.set("squared_norm", Role::input, DType::float64, {squared_norm});
  const core::UpdateScalars scalars = scalars_of(entry);
  call.structs("scalars", std::as_bytes(std::span(&scalars, 1)));
  call.set("not_finite", Role::updated, DType::int32, {0});
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::Update{.kind = entry.kind,
                         .slice_count = std::ssize(entry.slices),
                         .slices = at("slices"),
                         .scalars = at("scalars"),
                         .squared_norm = at("squared_norm"),
                         .weights = at("weights"),
                         .gradients = at("gradients"),
                         .first_moment = at("first_moment"),
                         .second_moment = at("second_moment"),
                         .rounded_weights = at("rounded_weights"),
                         .not_finite = at("not_finite")});
  };
}

}  // namespace millrace::checks
