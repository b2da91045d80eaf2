#include "backend/cpu/host.hpp"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "kernels/cpu/blas.hpp"
#include "support/text.hpp"

namespace millrace::cpu {
namespace {

/// Room for more cores than one cpu_set_t holds.
using CoreMask = std::array<cpu_set_t, 8>;

std::vector<std::string> lines_of(const std::string& path) {
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    lines.push_back(line);
  }
  return lines;
}

/// Word `index` of a file, if it is a number that is not negative: "max" and -1 mean no limit.
std::optional<std::int64_t> number_in(const std::string& path, int index = 0) {
  std::ifstream file(path);
  std::int64_t value = 0;
  for (int word = 0; word <= index; ++word) {
    file >> value;
  }
  return file && value >= 0 ? std::optional(value) : std::nullopt;
}

/// The number on the line that starts with the word `key`.
std::optional<std::int64_t> entry_in(const std::string& path, const std::string& key) {
  for (const std::string& line : lines_of(path)) {
    std::istringstream words(line);
    std::string word;
    std::int64_t value = 0;
    if (words >> word >> value && word == key) {
      return value;
    }
  }
  return std::nullopt;
}

bool lists(const std::string& list, const std::string& word) {
  return ("," + list + ",").find("," + word + ",") != std::string::npos;
}

/// The process's group under a version 1 controller, or under version 2 for an empty name.
std::optional<std::string> own_cgroup(const std::string& root, const std::string& controller) {
  for (const std::string& line : lines_of(root + "/proc/self/cgroup")) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second != std::string::npos &&
        lists(line.substr(first + 1, second - first - 1), controller)) {
      return line.substr(second + 1);
    }
  }
  return std::nullopt;
}

/// The folders of the process's group and of its visible ancestors, in both cgroup versions.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  for (const std::string& line : lines_of(root + "/proc/self/mountinfo")) {
    std::string skipped;
    std::string top;
    std::string mount_point;
    std::string type;
    std::string options;
    std::istringstream words(line);
    words >> skipped >> skipped >> skipped >> top >> mount_point;
    while (words >> skipped && skipped != "-") {
    }
    words >> type >> skipped >> options;
    if (type != "cgroup2" && (type != "cgroup" || !lists(options, controller))) {
      continue;
    }
    const auto group = own_cgroup(root, type == "cgroup2" ? "" : controller);
    if (!group) {
      continue;
    }
    // A container may mount only its own part of the tree.
    top = top == "/" ? "" : top;
    std::string path = (*group + "/").starts_with(top + "/") ? group->substr(top.size()) : "";
    const std::string base = root + mount_point;
    for (; path.size() > 1 && path.front() == '/'; path.erase(path.rfind('/'))) {
      folders.push_back(base + path);
    }
    folders.push_back(base);
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* prefix;  ///< Of the entries in memory.stat that include the groups below.
};

void apply_limit(const std::string& folder, const MemoryFiles& files, HostMemory& memory) {
  const auto limit = number_in(folder + files.limit);
  if (!limit) {
    return;
  }
  std::int64_t used = number_in(folder + files.usage).value_or(0);
  for (const char* cache : {"inactive_file", "active_file"}) {
    used -= entry_in(folder + "/memory.stat", files.prefix + std::string(cache)).value_or(0);
  }
  memory.total = std::min(memory.total, *limit);
  memory.free = std::min(memory.free, *limit - std::clamp<std::int64_t>(used, 0, *limit));
}

[[noreturn]] void refuse_allocation(std::int64_t bytes) {
  support::fail<OutOfMemory>("the host cannot provide {} of memory; use a smaller batch or model",
                             support::format_bytes(bytes));
}

}  // namespace

std::vector<int> allowed_cores() {
  CoreMask mask{};
  std::vector<int> cores;
  if (sched_getaffinity(0, sizeof(mask), mask.data()) == 0) {
    for (int core = 0; core < static_cast<int>(sizeof(mask)) * 8; ++core) {
      if (CPU_ISSET_S(core, sizeof(mask), mask.data())) {
        cores.push_back(core);
      }
    }
  }
  return cores.empty() ? std::vector{0} : cores;
}

std::optional<int> quota_cores(const std::string& root) {
  std::optional<int> tightest;
  const auto apply = [&](std::optional<std::int64_t> quota, std::optional<std::int64_t> period) {
    if (quota && period && *period > 0) {
      // Rounded down: one throttled thread holds up its whole team.
      const auto cores = static_cast<int>(std::clamp<std::int64_t>(*quota / *period, 1, 1 << 20));
      tightest = std::min(tightest.value_or(cores), cores);
    }
  };
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    apply(number_in(folder + "/cpu.max"), number_in(folder + "/cpu.max", 1));
    apply(number_in(folder + "/cpu.cfs_quota_us"), number_in(folder + "/cpu.cfs_period_us"));
  }
  return tightest;
}

HostMemory host_memory(const std::string& root) {
  const std::int64_t installed = sysconf(_SC_PHYS_PAGES) * (sysconf(_SC_PAGESIZE) / 1024);
  const std::string path = root + "/proc/meminfo";
  const std::int64_t total = entry_in(path, "MemTotal:").value_or(installed);
  HostMemory memory{total * 1024, entry_in(path, "MemAvailable:").value_or(total) * 1024};
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    apply_limit(folder, {"/memory.max", "/memory.current", ""}, memory);
    apply_limit(folder, {"/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"}, memory);
  }
  return memory;
}

std::string processor_name(const std::string& root) {
  std::ifstream file(root + "/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) {
      return line.substr(colon + 2);
    }
  }
  return "CPU";
}

core::Memory allocate_host(std::int64_t bytes) {
  constexpr std::int64_t kHugePage = 2 << 20;
  if (bytes < kHugePage) {
    void* block = std::aligned_alloc(
        core::kAlignment, core::round_up(std::max<std::int64_t>(bytes, 1), core::kAlignment));
    if (block == nullptr) {
      refuse_allocation(bytes);
    }
    return {static_cast<std::byte*>(block), [](std::byte* data) { std::free(data); }};
  }
  // Linux grants more than it has, and kills the process that touches it.
  if (bytes > host_memory().total) {
    refuse_allocation(bytes);
  }
  const std::size_t length = bytes + kHugePage;
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    refuse_allocation(bytes);
  }
  madvise(mapping, length, MADV_HUGEPAGE);  // Only a hint, which a kernel may lack.
  void* block = mapping;
  std::size_t room = length;
  std::align(kHugePage, bytes, block, room);
  return {static_cast<std::byte*>(block), [=](std::byte*) { munmap(mapping, length); }};
}

void prepare_thread(const std::vector<int>& cores) {
#ifdef __x86_64__
  // Denormal numbers cost a hundred cycles each, and Adam's moments decay into them.
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
#endif
  SingleThreadedBlas::adopt_thread();
  if (!cores.empty()) {
    CoreMask mask{};
    for (const int core : cores) {
      CPU_SET_S(core, sizeof(mask), mask.data());
    }
    // It fails only if the cores were taken away meanwhile, and then the thread runs unpinned.
    sched_setaffinity(0, sizeof(mask), mask.data());
  }
}

}  // namespace millrace::cpu
