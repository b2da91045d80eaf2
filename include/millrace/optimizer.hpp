#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace millrace {

// Definitions and defaults are those of torch.optim.

struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
};

struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
};

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 1e-2;
};

using Optimizer = std::variant<Adam, AdamW, Sgd>;

/// How many fp32 values the optimizer keeps for each parameter: 0, 1 or 2.
[[nodiscard]] int state_count(const Optimizer& optimizer);

/// Parameters with settings of their own. One that several groups name belongs to the first,
/// unless they set `combines`.
struct ParameterGroup {
  /// Parameters ("fc.bias"), or all under a layer or a prefix ("layer4"). `*` stands for any text.
  std::vector<std::string> names{};
  double lr_scale = 1;                   ///< Multiplies the learning rate.
  std::optional<double> weight_decay{};  ///< Replaces the optimizer's.
  /// They keep their values, and no pass computes a gradient that only they would need. As with
  /// `requires_grad = False`, a frozen batch norm still follows each micro-batch's statistics.
  bool frozen = false;
  /// Makes the group apply on top of any others that name a parameter: it multiplies their rate,
  /// and may replace their weight decay or freeze the parameter.
  bool combines = false;
};

// A schedule advances once per update. It may begin with a linear warm-up, in which its update k,
// counted from 1, has k / `warmup` of the optimizer's rate. The rest follows as in SequentialLR.

struct ConstantRate {
  std::int64_t warmup = 0;
  std::int64_t start = 0;  ///< The updates before the schedule's first, if it began on resuming.
};

/// CosineAnnealingLR. After `steps` updates, which include the warm-up, it stays at `final_lr`.
struct CosineRate {
  std::int64_t steps = 0;
  double final_lr = 0;
  std::int64_t warmup = 0;
  std::int64_t start = 0;  ///< As in ConstantRate.
};

using RateSchedule = std::variant<ConstantRate, CosineRate>;

}  // namespace millrace
