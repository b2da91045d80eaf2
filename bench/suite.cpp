#include "bench/suite.hpp"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <list>
#include <string_view>

#include "bench/families.hpp"
#include "support/text.hpp"
#include "support/values.hpp"

namespace millrace::bench {
namespace {

/// Rises when a benchmark's name or a counter goes, or changes its meaning.
constexpr const char* kSchemaVersion = "1";

void print_help() {
  std::puts(
      "Checks, then times, each kernel, product, copy, launch, plan and step.\n"
      "  --devices=LIST     default: the GPUs, else cpu:0,cpu:1\n"
      "  --threads=COUNT    of each CPU device (default 1)\n"
      "  --precision=NAME   default: bf16 where the device has it, else fp32\n"
      "  --rows=COUNT       default 32\n"
      "  --image-size=SIDE  default: 224 on a GPU, 128 on the CPU\n"
      "  --conv=N,H,W,C,K,SIDE[,STRIDE[,GROUPS]]  only this convolution: K filters, padded by "
      "SIDE/2\n"
      "  --linear=N,INPUTS,OUTPUTS                only this linear layer\n"
      "  --norm=N,H,W,C                           only this batch norm; all three can be repeated\n"
      "  --tiny             sizes that exercise the code and measure nothing\n"
      "Google Benchmark's own:");
  benchmark::PrintDefaultHelp();
}

int parse_count(std::string_view argument, int least, int most) {
  const std::string_view text = argument.substr(argument.find('=') + 1);
  const char* const end = text.data() + text.size();
  int count = 0;
  if (std::from_chars(text.data(), end, count).ptr != end || count < least || count > most) {
    support::fail("'{}' is not possible; give a number from {} to {}", argument, least, most);
  }
  return count;
}

/// From `least` to `most` sizes. Those that are left out are 1.
std::vector<int> parse_sizes(std::string_view argument, std::size_t least, std::size_t most) {
  std::vector<int> sizes;
  for (const std::string& part :
       support::split_list(std::string(argument.substr(argument.find('=') + 1)))) {
    sizes.push_back(parse_count(part, 1, 1 << 20));
  }
  if (sizes.size() < least || sizes.size() > most) {
    support::fail("'{}' has the wrong number of sizes; --help shows them", argument);
  }
  sizes.resize(most, 1);
  return sizes;
}

/// Reads what Google Benchmark has left of the command line.
Settings parse_settings(std::span<char* const> arguments, bool simulated) {
  Settings settings{.tiny = simulated, .simulated = simulated};
  for (const std::string_view argument : arguments) {
    const std::string_view value = argument.substr(argument.find('=') + 1);
    if (argument.starts_with("--devices=")) {
      settings.devices = value;
    } else if (argument.starts_with("--threads=")) {
      settings.threads = parse_count(argument, 1, 256);
    } else if (argument.starts_with("--precision=")) {
      settings.precision = value;
    } else if (argument.starts_with("--rows=")) {
      settings.rows = parse_count(argument, 1, 4096);
    } else if (argument.starts_with("--image-size=")) {
      settings.image_size = parse_count(argument, 64, 1024);
    } else if (argument.starts_with("--conv=")) {
      settings.convolutions.push_back(parse_sizes(argument, 6, 8));
    } else if (argument.starts_with("--linear=")) {
      settings.linears.push_back(parse_sizes(argument, 3, 3));
    } else if (argument.starts_with("--norm=")) {
      settings.norms.push_back(parse_sizes(argument, 4, 4));
    } else if (argument == "--tiny") {
      settings.tiny = true;
    } else {
      support::fail("'{}' is not understood; --help lists the flags", argument);
    }
  }
  return settings;
}

/// Each device once, in the order of the list.
Devices open_distinct(const Settings& settings, const Harness& harness) {
  const auto warn = [](const std::string& text) { fmt::print(stderr, "warning: {}\n", text); };
  std::string list = settings.devices;
  if (list.empty()) {
    list = default_devices(0, warn);
    list += list == "cpu:0" ? ",cpu:1" : "";
  }
  const Devices opened =
      open_devices(list, {.threads = settings.threads, .pin_threads = true, .on_warning = warn});
  std::vector<std::shared_ptr<core::Device>> distinct;
  for (const std::shared_ptr<core::Device>& entry : opened.entries()) {
    if (std::count(distinct.begin(), distinct.end(), entry) == 0) {
      distinct.push_back(entry);
    }
  }
  if (harness.wrap) {
    std::transform(distinct.begin(), distinct.end(), distinct.begin(), harness.wrap);
  }
  return Devices(distinct);
}

void describe_run(const Settings& settings, const Devices& devices) {
  benchmark::AddCustomContext("schema_version", kSchemaVersion);
  benchmark::AddCustomContext("simulated", settings.simulated ? "true" : "false");
  benchmark::AddCustomContext("tiny", settings.tiny ? "true" : "false");
  for (int index = 0; index < devices.size(); ++index) {
    const DeviceInfo& info = devices.info(index);
    benchmark::AddCustomContext(
        info.name,
        info.description + (info.gpu < 0 ? fmt::format(", threads: {}", info.threads) : ""));
  }
}

/// Returns whether every result was right.
bool run_benchmarks(const Settings& settings, const Devices& devices) {
  Registry registry(settings);
  std::list<Target> targets;  // The benchmarks point to them.
  for (const std::shared_ptr<core::Device>& device : devices.entries()) {
    const auto same_model = [&](const Target& known) {
      return known.device().info().description == device->info().description;
    };
    if (std::none_of(targets.begin(), targets.end(), same_model)) {
      Target& target = targets.emplace_back(*device, registry);
      add_ceilings(target);
      if (settings.has_own_shapes()) {
        add_own_products(target, settings);
        add_own_norms(target, settings);
        continue;
      }
      add_kernels(target);
      add_products(target);
      add_launches(target);
    }
  }
  if (!settings.has_own_shapes()) {
    add_copies(targets.front(), devices);
    add_hand_overs(targets.front(), devices);
    add_planning(registry);
    add_steps(targets.front(), devices);
  }
  describe_run(settings, devices);
  if (benchmark::RunSpecifiedBenchmarks() == 0) {
    support::fail("nothing matches the filter; --benchmark_list_tests names the benchmarks");
  }
  return !registry.failed();
}

}  // namespace

int run_suite(int argc, char** argv, const Harness& harness) {
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);  // As the program does.
  benchmark::Initialize(&argc, argv, print_help);
  try {
    const Settings settings = parse_settings({argv + 1, argv + argc}, harness.simulated);
    return run_benchmarks(settings, open_distinct(settings, harness)) ? 0 : 1;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return dynamic_cast<const InvalidArgument*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace millrace::bench
