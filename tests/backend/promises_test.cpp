// The promises of core/ops.hpp and core/primitives.hpp on which bit-identical training rests.

#include <algorithm>
#include <cmath>

#include "backend/reference.hpp"
#include "backend/suite.hpp"

namespace millrace::test {
namespace {

using checks::Buffers;
using checks::Call;
using checks::make_call;
using checks::Role;
using Promise = OnDevice;

/// Visits the calls of a primitive that have the buffer `name`.
void for_each_call_with(const std::string& primitive, const std::string& name,
                        const std::function<void(checks::Runner&, Call&)>& body) {
  const std::vector<checks::Case> cases = cases_of(primitive);
  int visited = 0;
  for_each_setting([&](const Setting& setting) {
    // A stride of 3 meets every combination of options, whose periods are powers of two.
    for (std::int64_t i = std::ssize(cases) - 1; i >= 0; i -= 3) {
      if (Call call = make_call(cases[i], setting.precision); call.has(name)) {
        SCOPED_TRACE(primitive + ", " + call.detail);
        body(setting.runner, call);
        ++visited;
      }
    }
  });
  EXPECT_GT(visited, 0);
}

TEST_F(Promise, TwoTermsEqualTheirStoredSum) {
  for (const char* primitive :
       {"batch_norm_backward", "relu_backward", "max_pool_backward", "average_pool_backward"}) {
    for_each_call_with(primitive, "term2", [](checks::Runner& runner, const Call& call) {
      EXPECT_TRUE(checks::same_bits(runner.run(call), runner.run(checks::with_one_term(call))));
    });
  }
}

TEST_F(Promise, OptionalOutputsChangeNothingElse) {
  const std::pair<std::string, std::vector<std::string>> omissions[] = {
      {"batch_norm_backward", {"dx"}},
      {"batch_norm_backward", {"dresidual"}},
      {"batch_norm_backward", {"dresidual", "dx"}},
      {"max_pool_forward", {"winners"}},
      {"cross_entropy", {"gradient"}},
      {"mse", {"gradient"}}};
  for (const auto& omission : omissions) {
    for_each_call_with(omission.first, omission.second.front(),
                       [&](checks::Runner& runner, Call& call) {
                         const Buffers all = runner.run(call);
                         for (const std::string& name : omission.second) {
                           call.buffers.erase(name);
                         }
                         EXPECT_TRUE(checks::same_bits(runner.run(call), all))
                             << "without " << omission.second.back();
                       });
  }
}

TEST_F(Promise, RecomputingEqualsTraining) {
  for_each_setting([](const Setting& setting) {
    for (const checks::Case& any : cases_of("batch_norm_forward")) {
      auto entry = std::get<checks::NormForwardCase>(any);
      if (entry.mode == Mode::train && entry.relu) {
        const Call call = make_call(entry, setting.precision);
        entry.mode = Mode::recompute;
        EXPECT_TRUE(checks::same_bits(setting.runner.run(make_call(entry, setting.precision)),
                                      setting.runner.run(call)))
            << call.detail;
      }
    }
  });
}

template <typename NormCase>
void expect_equal_variants(const Setting& setting, const char* primitive) {
  for (const checks::Case& any : cases_of(primitive)) {
    auto entry = std::get<NormCase>(any);
    if (entry.extras.variant != core::NormVariant::fastest) {
      const Call call = make_call(entry, setting.precision);
      entry.extras.variant = core::NormVariant::fastest;
      EXPECT_TRUE(checks::same_bits(setting.runner.run(call),
                                    setting.runner.run(make_call(entry, setting.precision))))
          << call.detail;
    }
  }
}

TEST_F(Promise, ANormsVariantsGiveTheSameBits) {
  for_each_setting([](const Setting& setting) {
    expect_equal_variants<checks::NormForwardCase>(setting, "fused_norm_forward");
    expect_equal_variants<checks::NormBackwardCase>(setting, "fused_norm_backward");
  });
}

/// Shifts each channel so that rounding alone decides the sign of its first output.
void check_borderline_mask(const Setting& setting, std::int64_t channels) {
  constexpr std::int64_t kPositions = 5;
  Call forward = make_call(checks::NormForwardCase{kPositions, channels, Mode::train, true},
                           setting.precision);
  const Buffers statistics = setting.runner.run(forward);
  for (std::int64_t c = 0; c < channels; ++c) {
    forward.values("shift")[c] = static_cast<float>(
        (statistics.at("mean").values[c] - forward.values("x")[c]) *
        statistics.at("inverse_deviation").values[c] * forward.values("scale")[c]);
  }
  const checks::Values y = setting.runner.run(forward).at("y").values;

  Call backward =
      make_call(checks::NormBackwardCase{kPositions, channels, true}, setting.precision);
  for (const char* name : {"x", "scale", "shift"}) {
    backward.values(name) = forward.values(name);
  }
  for (const char* name : {"mean", "inverse_deviation"}) {
    backward.values(name) = statistics.at(name).values;
  }
  // With a gradient of ones, dshift counts the outputs that the mask lets through.
  backward.values("term1").assign(y.size(), 1);
  backward.values("dshift").assign(channels, 0);
  checks::Values positive(channels);
  for (std::size_t i = 0; i < y.size(); ++i) {
    positive[i % channels] += y[i] > 0 ? 1 : 0;
  }
  EXPECT_EQ(setting.runner.run(backward).at("dshift").values, positive);
}

TEST_F(Promise, TheRecomputedReluMaskIsTheForwardPasses) {
  for_each_setting([](const Setting& setting) {
    check_borderline_mask(setting, 256);
    check_borderline_mask(setting, 255);
  });
}

TEST_F(Promise, MaxPoolingFindsARealPixelAmongInfinities) {
  for_each_setting([](const Setting& setting) {
    for (const std::int64_t channels : {3, 8}) {
      const checks::PoolCase entry{{{1, 4, 5, channels}, {3, 3, 2, 2, 1, 1}}, true};
      Call call = make_call(entry, setting.precision);
      std::fill(call.values("x").begin(), call.values("x").end(), -INFINITY);
      const Buffers out = setting.runner.run(call);
      for (const auto& [name, values] : reference(entry, call)) {
        EXPECT_EQ(out.at(name).values, values) << name;
      }
    }
  });
}

TEST_F(Promise, DropoutMasksDoNotDependOnHowRowsAreDivided) {
  for_each_setting([](const Setting& setting) {
    checks::DropoutCase entry{5, 37, 0.5F};
    const checks::Values whole =
        setting.runner.run(make_call(entry, setting.precision)).at("mask").values;
    entry.rows = 2;
    entry.key.first_row += 3;
    EXPECT_EQ(setting.runner.run(make_call(entry, setting.precision)).at("mask").values,
              checks::Values(whole.end() - 2 * entry.row_elements, whole.end()));
  });
}

TEST_F(Promise, ASlicesSquaresDoNotDependOnTheOtherSlices) {
  for_each_setting([](const Setting& setting) {
    auto entry = std::get<checks::SquaresCase>(cases_of("slice_squares").back());
    const checks::Values all =
        setting.runner.run(make_call(entry, setting.precision)).at("sums").values;
    entry.slices.erase(entry.slices.begin(), entry.slices.begin() + 2);
    const checks::Values rest =
        setting.runner.run(make_call(entry, setting.precision)).at("sums").values;
    EXPECT_TRUE(std::equal(rest.begin() + 1, rest.end(), all.begin() + 3, all.end()));
  });
}

/// The device and the reference each continue from their own state.
void check_trajectory(const Setting& setting, checks::UpdateCase entry) {
  Buffers state;
  Expected expected;
  for (entry.step = 1; entry.step <= 4; ++entry.step) {
    Call call = make_call(entry, setting.precision);
    Call exact = call;
    SCOPED_TRACE(call.detail);
    for (const auto& [name, buffer] : state) {
      if (name != "gradients") {
        call.values(name) = buffer.values;
        exact.values(name) = expected.at(name);
      }
    }
    state = setting.runner.run(call, {.graph = setting.traits.graphs && entry.step > 1});
    expected = reference(entry, exact);
    for (const auto& [name, values] : expected) {
      EXPECT_LE(checks::error_beyond_rounding(state.at(name), values), call.tolerance) << name;
    }
    if (call.has("rounded_weights")) {
      call.set("rounded_weights", Role::input, DType::bfloat16, state.at("weights").values);
      EXPECT_EQ(state.at("rounded_weights").values, call.values("rounded_weights"));
    }
  }
}

TEST_F(Promise, OptimizersFollowTheReferenceOverSeveralSteps) {
  for_each_setting([](const Setting& setting) {
    for (const checks::Case& any : cases_of("update")) {
      if (const auto& entry = std::get<checks::UpdateCase>(any); entry.max_norm < 100) {
        check_trajectory(setting, entry);
      }
    }
  });
}

TEST_F(Promise, AGradientThatIsNotFiniteRaisesAFlagThatStaysUp) {
  for_each_setting([](const Setting& setting) {
    for (const checks::Case& entry : cases_of("update")) {
      Call call = make_call(entry, setting.precision);
      SCOPED_TRACE(call.detail);
      const auto flag = [&] { return setting.runner.run(call).at("not_finite").values.front(); };
      call.values("not_finite") = {1};
      EXPECT_EQ(flag(), 1);
      call.values("not_finite") = {0};
      for (const double value : {NAN, -INFINITY}) {
        call.values("gradients").back() = value;
        EXPECT_EQ(flag(), 1) << value;
      }
    }
  });
}

TEST_F(Promise, PaddingStaysZeroThroughAnUpdate) {
  for_each_setting([](const Setting& setting) {
    checks::UpdateCase entry{{{0, 8, 1}}, core::OptimizerKind::adam, 0.9, 0.1};
    entry.step = 1;
    Call call = make_call(entry, setting.precision);
    call.values("weights").back() = 0;
    call.values("gradients").back() = 0;
    for (const auto& [name, buffer] : setting.runner.run(call)) {
      EXPECT_EQ(buffer.values.back(), 0) << name;
    }
  });
}

}  // namespace
}  // namespace millrace::test
