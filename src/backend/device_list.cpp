#include "backend/device_list.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <fstream>
#include <map>
#include <set>
#include <string_view>

#include "support/text.hpp"

namespace millrace::backend {
namespace {

/// Far above any machine's, and low enough that a mistyped count cannot exhaust memory.
constexpr int kMaxListEntries = 4096;
constexpr const char* kListForm =
    "write entries as cuda:N or cpu:N with commas between them, such as cuda:0,cuda:1";

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

DeviceKind parse_kind(std::string_view entry) {
  std::string word(trim(entry.substr(0, entry.find(':'))));
  std::transform(word.begin(), word.end(), word.begin(),
                 [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); });
  if (word != "cpu" && word != "cuda") {
    support::fail("unknown device '{}'; {}", entry, kListForm);
  }
  return word == "cpu" ? DeviceKind::cpu : DeviceKind::cuda;
}

int parse_ordinal(std::string_view entry) {
  const std::size_t colon = entry.find(':');
  if (colon == std::string_view::npos) {
    return 0;
  }
  const std::string_view digits = trim(entry.substr(colon + 1));
  const char* end = digits.data() + digits.size();
  int ordinal = 0;
  const std::from_chars_result result = std::from_chars(digits.data(), end, ordinal);
  if (result.ec != std::errc() || result.ptr != end || ordinal < 0 || ordinal >= kMaxListEntries) {
    support::fail("the device '{}' needs a number from 0 to {} after its colon; {}", entry,
                  kMaxListEntries - 1, kListForm);
  }
  return ordinal;
}

std::string model_name(const std::filesystem::path& information) {
  constexpr std::string_view kKey = "Model:";
  std::ifstream file(information);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(kKey)) {
      return std::string(trim(std::string_view(line).substr(kKey.size())));
    }
  }
  return "NVIDIA GPU";
}

using GpuLists = std::vector<std::vector<std::string>>;
/// The process that takes each GPU.
using GpuOwners = std::map<std::string, std::size_t>;

/// Gives a process one more GPU: a free one, or else one whose owner can get another in its place.
bool take_gpu(const GpuLists& seen, std::size_t process, GpuOwners& owners,
              std::set<std::size_t>& asked) {
  if (!asked.insert(process).second) {
    return false;
  }
  for (const std::string& gpu : seen[process]) {
    if (owners.emplace(gpu, process).second) {
      return true;
    }
  }
  for (const std::string& gpu : seen[process]) {
    if (take_gpu(seen, owners.at(gpu), owners, asked)) {
      owners[gpu] = process;
      return true;
    }
  }
  return false;
}

/// Gives each process `each` GPUs of its own. The result is empty if there are too few.
GpuOwners take_gpus(const GpuLists& seen, std::size_t each) {
  GpuOwners owners;
  for (std::size_t process = 0; process < seen.size(); ++process) {
    for (std::size_t taken = 0; !seen[process].empty() && taken < each; ++taken) {
      if (std::set<std::size_t> asked; !take_gpu(seen, process, owners, asked)) {
        return {};
      }
    }
  }
  return owners;
}

}  // namespace

DeviceList parse_device_list(const std::string& text) {
  if (trim(text).empty()) {
    support::fail("the device list is empty; {}", kListForm);
  }
  DeviceList list;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(',', start), text.size());
    const std::string_view entry = trim(std::string_view(text).substr(start, end - start));
    if (entry.empty()) {
      support::fail("the device list '{}' has an empty entry; remove the extra comma", text);
    }
    const DeviceKind kind = parse_kind(entry);
    if (!list.ordinals.empty() && kind != list.kind) {
      support::fail("the device list '{}' mixes GPUs and CPU devices; list only one kind", text);
    }
    list.kind = kind;
    list.ordinals.push_back(parse_ordinal(entry));
    start = end + 1;
  }
  return list;
}

std::string choose_devices(const std::vector<DeviceInfo>& gpus, int count,
                           const WarningHandler& on_warning) {
  if (count < 0 || count > kMaxListEntries) {
    support::fail("{} devices were asked for; ask for 1 to {}, or for 0 to get all", count,
                  kMaxListEntries);
  }
  std::vector<std::string> usable;
  for (const DeviceInfo& gpu : gpus) {
    if (gpu.problem.empty()) {
      usable.push_back(gpu.name);
    } else if (on_warning) {
      on_warning(fmt::format("{} ({}) is not used: {}", gpu.name, gpu.description, gpu.problem));
    }
  }
  const std::size_t entries = count > 0 ? count : std::max<std::size_t>(usable.size(), 1);
  std::string list;
  for (std::size_t i = 0; i < entries; ++i) {
    list += i == 0 ? "" : ",";
    list += usable.empty() ? fmt::format("cpu:{}", i)
                           : usable[i * std::min(usable.size(), entries) / entries];
  }
  return list;
}

GpuLists assign_gpus(const GpuLists& seen) {
  GpuOwners owners;
  for (std::size_t each = 1;; ++each) {
    GpuOwners more = take_gpus(seen, each);
    if (more.empty()) {
      break;
    }
    owners = std::move(more);
  }
  GpuLists taken(seen.size());
  for (const auto& [gpu, process] : owners) {
    taken[process].push_back(gpu);
  }
  return taken;
}

std::vector<DeviceInfo> own_gpus(std::vector<DeviceInfo> gpus, const core::Locality& locality) {
  const std::size_t others = std::erase_if(gpus, [&](const DeviceInfo& gpu) {
    return gpu.problem.empty() &&
           std::count(locality.gpus.begin(), locality.gpus.end(), gpu.uuid) == 0;
  });
  if (others > 0 && locality.gpus.empty()) {
    support::fail(
        "there are too few GPUs for each process to have its own, which NCCL needs (this host has "
        "{} processes, and this one sees {} usable GPUs); start fewer, or let them see more GPUs",
        locality.host.count, others);
  }
  return gpus;
}

std::vector<DeviceInfo> driver_gpus(const std::filesystem::path& folder,
                                    const std::string& problem) {
  std::vector<std::filesystem::path> bus_addresses;
  std::error_code no_driver;
  for (const auto& entry : std::filesystem::directory_iterator(folder, no_driver)) {
    bus_addresses.push_back(entry.path());
  }
  std::sort(bus_addresses.begin(), bus_addresses.end());

  std::vector<DeviceInfo> gpus;
  gpus.reserve(bus_addresses.size());
  for (const std::filesystem::path& address : bus_addresses) {
    gpus.push_back({.name = fmt::format("cuda:{}", gpus.size()),
                    .description = model_name(address / "information"),
                    .problem = problem});
  }
  return gpus;
}

}  // namespace millrace::backend
