#include <algorithm>

#include "cli/flags/groups.hpp"
#include "cli/interrupt.hpp"
#include "cli/report.hpp"
#include "support/table.hpp"

namespace millrace::cli {
namespace {

std::string end_name(const Devices& devices, int entry) {
  return entry == kHostDevice ? "host" : devices.info(entry).name;
}

/// Whether a copy between two GPUs has to go through the host.
bool is_staged(const Request& request, const Devices& devices, int from, int to) {
  if (from == kHostDevice || to == kHostDevice || devices.info(from).threads > 0 ||
      devices.info(from).name == devices.info(to).name) {
    return false;
  }
  const std::vector<std::string>& peers = devices.info(from).peers;
  return !request.placement.device_options.peer_access ||
         std::find(peers.begin(), peers.end(), devices.info(to).name) == peers.end();
}

/// Returns the cell of the matrix.
std::string report_link(const Request& request, const Devices& devices, int from, int to,
                        Report& report, Console& console) {
  const bool staged = is_staged(request, devices, from, to);
  Json& json = report.json["links"].emplace_back(
      Json{{"from", end_name(devices, from)},
           {"to", end_name(devices, to)},
           {"peer_access", from == kHostDevice || to == kHostDevice ? Json() : Json(!staged)},
           {"bandwidth", nullptr},
           {"latency", nullptr}});
  try {
    const Link link = measure_link(devices, from, to);
    json["bandwidth"] = link.bandwidth;
    json["latency"] = link.latency;
    return fmt::format("{:.1f} ({:.0f}){}", link.bandwidth / 1e9, link.latency * 1e6,
                       staged ? "*" : "");
  } catch (const Error& error) {
    console.warn(fmt::format("the link from {} to {} was not measured: {}", end_name(devices, from),
                             end_name(devices, to), error.what()));
    return "failed";
  }
}

void report_links(const Request& request, const Devices& devices, Report& report,
                  Console& console) {
  std::vector<std::vector<std::string>> rows{{"from \\ to"}};
  for (int from = kHostDevice; from < devices.size(); ++from) {
    rows[0].push_back(end_name(devices, from));
    rows.push_back({end_name(devices, from)});
    for (int to = kHostDevice; to < devices.size(); ++to) {
      stop_if_interrupted();
      rows.back().push_back(from == to ? "-"
                                       : report_link(request, devices, from, to, report, console));
    }
  }
  const std::string matrix = support::table_text(rows);
  const bool invented = request.simulated_gpus && devices.info(0).threads == 0;
  report.text += fmt::format(
      "\n{}, in GB/s (and microseconds of latency):\n{}{}",
      invented ? "copies as simulated, not measured" : "measured copies", matrix,
      matrix.find('*') == std::string::npos ? "" : "* without peer access, so through the host\n");
}

Report run_devices(const Request& request, Console& console) {
  const std::vector<DeviceInfo> devices = list_devices();
  const std::string usual = default_devices();
  Report report{.text = fmt::format("{}default: --devices {}\n", devices_text(devices), usual)};
  report.json["hardware"]["devices"] = Json::parse(to_json(devices));
  report.json["default_devices"] = support::split_list(usual);
  report.json["links"] = Json::array();
  try {
    if (const std::string& list = request.placement.devices; !request.output.no_measure) {
      report_links(request,
                   open_devices(list.empty() ? usual : list, device_options(request, console)),
                   report, console);
    }
  } catch (const DeviceError& error) {
    console.warn(fmt::format("no link was measured: {}", error.what()));
  }
  return report;
}

}  // namespace

Command devices_command(Request& request) {
  const FlagGroup links{
      "Links",
      {text_flag("--devices", "LIST", request.placement.devices,
                 "Measure these (default: the GPUs, else the CPU)"),
       switch_flag("--no-peer-access", request.placement.device_options.peer_access,
                   "Copy between GPUs through the host", false),
       switch_flag("--no-measure", request.output.no_measure,
                   "Only list the devices, and open none")}};
  return {"devices",
          "List the GPUs and the CPU, and measure the links between them",
          {links, output_flags(request)},
          {"millrace devices"},
          run_devices};
}

}  // namespace millrace::cli
