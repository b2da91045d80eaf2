#include <millrace/selftest.hpp>

#include <algorithm>

#include "cli/console.hpp"
#include "cli/flags/groups.hpp"
#include "cli/interrupt.hpp"
#include "cli/report.hpp"

namespace millrace::cli {
namespace {

Report run_selftest(const Request& request, Console& console) {
  DeviceOptions options = request.placement.device_options;
  options.on_warning = console.warning_handler();
  const std::string& list = request.placement.devices;
  const Devices devices =
      open_devices(list.empty() ? default_devices(0, options.on_warning) : list, options);
  if (devices.info(0).threads > 0) {
    console.warn("no GPU is tested; the CPU is only compared with itself on one thread");
  }
  const auto show_progress = [&](const SelftestRow& row) {
    stop_if_interrupted();
    if (console.is_terminal()) {
      console.redraw(fmt::format("{} {} {}", row.device,
                                 row.precision ? to_string(*row.precision) : "-", row.check));
    }
  };
  const support::Stopwatch clock;
  const std::vector<SelftestRow> rows = selftest(devices, {show_progress});
  const double seconds = clock.seconds();
  console.line(fmt::format("the self-test took {:.1f} s", seconds));

  Report report{.text = selftest_text(rows),
                .failed = std::any_of(rows.begin(), rows.end(),
                                      [](const SelftestRow& row) { return !row.passed(); })};
  report.json["checks"] = Json::parse(to_json(rows));
  report.json["hardware"]["devices"] = Json::parse(to_json(Placement{.devices = devices}.infos()));
  report.json["passed"] = !report.failed;
  report.json["seconds"] = seconds;
  return report;
}

}  // namespace

Command selftest_command(Request& request) {
  FlagGroup devices = device_flags(request);
  std::erase_if(devices.flags, [](const Flag& flag) {
    return flag.name != "--devices" && flag.name != "--threads" && flag.name != "--no-peer-access";
  });
  return {"selftest",
          "Check every kernel, precision, link and collective against the CPU",
          {devices, output_flags(request)},
          {"millrace selftest", "millrace selftest --devices cuda:0,cuda:1 --json"},
          run_selftest};
}

}  // namespace millrace::cli
