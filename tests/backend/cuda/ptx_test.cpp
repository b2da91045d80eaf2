// What nvcc made of the kernels.

#include <cxxabi.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <string>

#include <gtest/gtest.h>

namespace {

/// Counts of instructions, by the bytes that they move.
struct Accesses {
  std::map<int, int> loads;
  std::map<int, int> stores;
  int local = 0;
};

std::string demangled(const std::string& symbol) {
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : symbol;
}

bool holds(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

/// 16 for "ld.global.v4.u32".
int bytes_moved(const std::string& instruction) {
  const int lanes = holds(instruction, ".v4.") ? 4 : holds(instruction, ".v2.") ? 2 : 1;
  return lanes * std::stoi(instruction.substr(instruction.rfind('.') + 2)) / 8;
}

std::map<std::string, Accesses> read_kernels() {
  std::map<std::string, Accesses> kernels;
  Accesses* kernel = nullptr;
  std::ifstream ptx(MILLRACE_PTX_FILE);
  for (std::string word; ptx >> word;) {
    if (word == ".entry" && ptx >> word) {
      kernel = &kernels[demangled(word.substr(0, word.find('(')))];
    } else if (kernel != nullptr && word.starts_with("ld.global")) {
      ++kernel->loads[bytes_moved(word)];
    } else if (kernel != nullptr && word.starts_with("st.global")) {
      ++kernel->stores[bytes_moved(word)];
    } else if (kernel != nullptr && word == ".local") {
      ++kernel->local;
    }
  }
  return kernels;
}

struct StreamingKernel {
  const char* name;
  int wide_loads;  ///< At least this many, so that they can be in flight together.
  bool wide_stores;
  int other_stores;  ///< At most: of partial sums, masks and tails. More means a split store.
};

constexpr StreamingKernel kStreamingKernels[] = {
    // For each norm: 3 partial sums, 2 x 2 saved statistics, 2 running ones, 2 for the table.
    {"NormForward", 16, true, 2 * 11 + 4},
    {"NormBackward", 16, true, 2 * 5},
    {"AddTerms", 8, true, 1},
    {"ReluGradient", 8, true, 1},
    {"accumulate_kernel", 4, true, 1},
    {"add_bias_kernel", 8, true, 0},
    {"bias_gradient_kernel", 8, false, 2},
    {"max_pool_forward_kernel", 3, true, 1},
    {"max_pool_backward_kernel", 4, true, 0},
    {"average_pool_forward_kernel", 3, true, 0},
    {"average_pool_backward_kernel", 4, true, 0},
    {"global_pool_forward_kernel", 4, false, 1},
    {"global_pool_backward_kernel", 0, true, 0},
    {"upsample_forward_kernel", 1, true, 0},
    {"upsample_backward_kernel", 2, true, 0},
    {"copy_columns_kernel", 8, true, 0},
    {"convert_input_kernel", 0, true, 8},
    {"dropout_forward_kernel", 2, true, 2},
    {"DropoutGradient", 4, true, 1},
    {"slice_squares_kernel", 8, false, 1},
    {"update_kernel", 8, true, 3},
};

TEST(Ptx, StreamingKernelsMoveSixteenBytesAnAccess) {
  const std::map<std::string, Accesses> kernels = read_kernels();
  for (const StreamingKernel& expected : kStreamingKernels) {
    int variants = 0;
    for (auto [name, accesses] : kernels) {
      const bool scalar = holds(name, "Pack<float, 1>") || holds(name, "Pack<__nv_bfloat16, 1>");
      if (!holds(name, expected.name) || scalar) {
        continue;
      }
      ++variants;
      std::map<int, int>& stores = accesses.stores;
      const bool maps = holds(name, "Form)4");  // Form::mapped has no residual to load.
      EXPECT_GE(accesses.loads[16], maps ? 12 : expected.wide_loads) << name;
      EXPECT_EQ(stores[16] > 0, expected.wide_stores) << name;
      EXPECT_LE(stores[1] + stores[2] + stores[4] + stores[8], expected.other_stores) << name;
    }
    EXPECT_GT(variants, 0) << expected.name;
  }
}

TEST(Ptx, NoKernelUsesLocalMemory) {
  const std::map<std::string, Accesses> kernels = read_kernels();
  EXPECT_GT(kernels.size(), std::size(kStreamingKernels));
  for (const auto& [name, accesses] : kernels) {
    EXPECT_EQ(accesses.local, 0) << name;
  }
}

}  // namespace
