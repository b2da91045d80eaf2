// What holds for every method of core::Ops, at each of its cases.

#include <cmath>
#include <set>

#include "backend/reference.hpp"
#include "backend/suite.hpp"

namespace millrace::test {
namespace {

class Primitive : public OnDevice, public testing::WithParamInterface<std::string> {
 protected:
  using Body = std::function<void(const Setting&, const checks::Case&, checks::Call&)>;

  /// Visits the last case and every `stride`th one before it.
  static void for_each_call(std::int64_t stride, const Body& body) {
    const std::vector<checks::Case> cases = cases_of(GetParam());
    for_each_setting([&](const Setting& setting) {
      for (std::int64_t i = std::ssize(cases) - 1; i >= 0; i -= stride) {
        checks::Call call = checks::make_call(cases[i], setting.precision);
        SCOPED_TRACE(call.detail);
        body(setting, cases[i], call);
      }
    });
  }
};

TEST_P(Primitive, MatchesTheFloat64Reference) {
  for_each_call(1, [](const Setting& setting, const checks::Case& entry, const checks::Call& call) {
    const checks::Buffers out = setting.runner.run(call);
    const Expected expected = reference(entry, call);
    ASSERT_EQ(out.size(), expected.size());
    for (const auto& [name, values] : expected) {
      EXPECT_LE(checks::error_beyond_rounding(out.at(name), values), call.tolerance) << name;
    }
  });
}

TEST_P(Primitive, GivesTheSameBitsAtOtherAddressesAndInAGraph) {
  for_each_call(5, [](const Setting& setting, const checks::Case&, const checks::Call& call) {
    const checks::Buffers first = setting.runner.run(call);
    const core::RigOptions again{.graph = setting.traits.graphs, .shift = 3 * core::kAlignment};
    EXPECT_TRUE(checks::same_bits(setting.runner.run(call, again), first));
  });
}

/// Plants NaN in the middle of one input. Returns how many outputs it should reach.
std::int64_t check_nan(checks::Runner& runner, const checks::Case& entry, checks::Call call,
                       const std::string& input) {
  checks::Values& values = call.values(input);
  values[values.size() / 2] = NAN;
  const checks::Buffers out = runner.run(call);
  std::int64_t reached = 0;
  for (const auto& [name, expected] : reference(entry, call)) {
    const checks::Values& actual = out.at(name).values;
    std::int64_t lost = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      if (std::isnan(expected[i])) {
        ++reached;
        lost += std::isnan(actual[i]) ? 0 : 1;
      }
    }
    EXPECT_EQ(lost, 0) << "NaN in " << input << " did not reach " << name;
  }
  return reached;
}

TEST_P(Primitive, PassesNanOn) {
  const std::set<std::string> data{"first",    "source", "x",  "term1",      "term2",    "bias",
                                   "residual", "values", "dy", "prediction", "gradients"};
  std::int64_t reached = 0;
  const std::int64_t stride = cases_of(GetParam()).size() > 20 ? 5 : 1;
  for_each_call(
      stride, [&](const Setting& setting, const checks::Case& entry, const checks::Call& call) {
        for (const auto& [name, buffer] : call.buffers) {
          if (data.contains(name) && buffer.dtype != DType::uint8 && buffer.values.size() < 2000) {
            reached += check_nan(setting.runner, entry, call, name);
          }
        }
      });
  EXPECT_GT(reached, 0);
}

std::vector<std::string> primitive_names() {
  std::vector<std::string> names;
  for (const checks::PrimitiveCases& primitive : checks::primitives()) {
    names.push_back(primitive.name);
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(Ops, Primitive, testing::ValuesIn(primitive_names()),
                         [](const auto& instance) { return instance.param; });

}  // namespace
}  // namespace millrace::test
