#include "backend/cpu/cpu.hpp"
#include "backend/suite.hpp"

namespace millrace::test {

Subject subject() {
  return {.ordinals = {0, 1, 2, 3},
          .thread_counts = {1, 3},
          .open = [](const auto& ordinals, const auto& options) {
            return cpu::open(ordinals, options);
          }};
}

}  // namespace millrace::test
