#include <millrace/selftest.hpp>

#include <algorithm>
#include <limits>
#include <set>

#include "check/selftest/cases.hpp"
#include "check/selftest/links.hpp"
#include "check/selftest/runner.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using checks::Buffers;
using checks::Call;

/// Tiles of 4x4 lose about two decimal digits to their transforms.
constexpr double kWinogradTolerance = 128 * checks::kShortSum;

/// Keeps the first failure, or else the result that is nearest to its tolerance.
void note(SelftestRow& row, double error, double tolerance, const std::string& subject) {
  const auto share = [](double part, double whole) { return part == 0 ? 0 : part / whole; };
  if (!row.passed() || share(error, tolerance) < share(row.error, row.tolerance)) {
    return;
  }
  row.error = error;
  row.tolerance = tolerance;
  if (error > tolerance) {
    row.failure = fmt::format("{} has an error of {:.2g}, above {:.2g}", subject, error, tolerance);
  }
}

class Examiner {
 public:
  explicit Examiner(const SelftestOptions& options)
      : options_(options),
        cpu_(open_devices("cpu:0", {.threads = 1})),
        reference_(*cpu_.entries().front(), Precision::fp32) {}

  /// Adds a row, which `body` fills in. A failure of the device goes into the row.
  void check(SelftestRow row, const std::function<void(SelftestRow&)>& body) {
    try {
      body(row);
    } catch (const Error& error) {
      row.error = std::numeric_limits<double>::infinity();
      row.failure = error.what();
    }
    rows_.push_back(std::move(row));
    if (options_.on_row) {
      options_.on_row(rows_.back());
    }
  }

  void check_kernels(core::Device& device, Precision precision, bool every_case) {
    std::unique_ptr<checks::Runner> made;
    // Made within a check, so that a device which cannot even start gives failed rows.
    const auto runner = [&]() -> checks::Runner& {
      if (!made) {
        made = std::make_unique<checks::Runner>(device, precision);
      }
      return *made;
    };
    for (const checks::PrimitiveCases& primitive : primitives_) {
      check({primitive.name, device.info().name, precision}, [&](SelftestRow& row) {
        const std::span<const checks::Case> cases = primitive.cases;
        for (const checks::Case& entry : every_case ? cases : cases.last(1)) {
          const Call call = checks::make_call(entry, precision);
          compare(runner(), call, row);
          if (const auto* conv = std::get_if<checks::ConvCase>(&entry);
              conv && conv->every_engine) {
            compare_engines(runner(), *conv, call, row);
          }
        }
      });
    }
    if (device.traits().graphs) {
      check({"graph_replay", device.info().name, precision},
            [&](SelftestRow& /*row*/) { replay_each(runner(), precision); });
    }
  }

  [[nodiscard]] std::vector<SelftestRow> take_rows() { return std::move(rows_); }

 private:
  void compare(checks::Runner& runner, const Call& call, SelftestRow& row) {
    for (const checks::Deviation& found : checks::compare_with_cpu(runner, reference_, call)) {
      note(row, found.error, found.tolerance, fmt::format("{}: '{}'", call.detail, found.buffer));
    }
  }

  void compare_engines(checks::Runner& runner, const checks::ConvCase& conv, const Call& chosen,
                       SelftestRow& row) {
    while (const auto engine = runner.ops().next_conv_engine(conv.shape, conv.pass)) {
      Call call = chosen;
      call.detail += " with " + engine->name;
      call.tolerance = std::max(call.tolerance, engine->winograd ? kWinogradTolerance : 0);
      compare(runner, call, row);
    }
  }

  void replay_each(checks::Runner& runner, Precision precision) const {
    for (const checks::PrimitiveCases& primitive : primitives_) {
      // One of middling size: a capture freezes its arguments whatever their values.
      const Call call = checks::make_call(primitive.cases[primitive.cases.size() / 2], precision);
      const Buffers direct = runner.run(call);
      if (!checks::same_bits(runner.run(call, {.graph = true}), direct)) {
        support::fail<DeviceError>("{} ({}) gives other bits in a graph; turn graphs off",
                                   primitive.name, call.detail);
      }
    }
  }

  const SelftestOptions& options_;
  std::vector<checks::PrimitiveCases> primitives_ = checks::primitives();
  Devices cpu_;
  checks::Runner reference_;
  std::vector<SelftestRow> rows_;
};

void check_links(Examiner& examiner, const std::vector<core::Device*>& devices) {
  std::string names;
  for (core::Device* from : devices) {
    names += (names.empty() ? "" : ",") + from->info().name;
    for (core::Device* to : devices) {
      if (from != to) {
        examiner.check({"peer_copy", from->info().name + ">" + to->info().name},
                       [&](SelftestRow& /*row*/) { checks::check_link(*from, *to); });
      }
    }
  }
  if (devices.size() > 1) {
    examiner.check({"all_reduce", names}, [&](SelftestRow& row) {
      note(row, checks::all_reduce_error(devices), checks::kShortSum, "the sum");
    });
  }
}

}  // namespace

std::vector<SelftestRow> selftest(const Devices& devices, const SelftestOptions& options) {
  std::vector<core::Device*> distinct;
  for (const std::shared_ptr<core::Device>& entry : devices.entries()) {
    if (std::count(distinct.begin(), distinct.end(), entry.get()) == 0) {
      distinct.push_back(entry.get());
    }
  }
  if (distinct.empty()) {
    support::fail("the self-test was given no device; open at least one");
  }
  Examiner examiner(options);
  std::set<std::string> models;
  for (core::Device* device : distinct) {
    const bool first_of_its_model = models.insert(device->info().description).second;
    for (const Precision precision : device->info().precisions) {
      examiner.check_kernels(*device, precision, first_of_its_model);
    }
  }
  check_links(examiner, distinct);
  return examiner.take_rows();
}

}  // namespace millrace
