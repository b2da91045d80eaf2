#include "bench/suite.hpp"

int main(int argc, char** argv) {
  return millrace::bench::run_suite(argc, argv, {.simulated = MILLRACE_SIMULATED});
}
