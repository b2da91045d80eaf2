// The loader on a folder of photos. bench/torch_loader.py makes one and runs this on it.

#include <chrono>
#include <cstdio>

#include <benchmark/benchmark.h>

#include <millrace/millrace.hpp>

namespace millrace::bench {
namespace {

constexpr std::int64_t kLoaderBatch = 32;

/// Whole epochs by one worker. The rate is per second of the process's CPU time.
void time_decoding(benchmark::State& state, const std::string& folder, Purpose purpose) {
  const auto photos = open_dataset(folder, {.augment = true}).train;
  Loader loader(photos, {.batch = kLoaderBatch, .purpose = purpose});
  const auto read_epoch = [&] {
    std::int64_t rows = 0;
    for (const Batch& batch : loader) {
      rows += batch.at("images").shape[0];
    }
    return rows;
  };
  read_epoch();
  std::int64_t rows = 0;
  while (state.KeepRunning()) {
    rows += read_epoch();
  }
  state.SetItemsProcessed(rows);
}

/// Trains a small CNN, and reports how much longer an epoch's first step takes than the others.
void time_boundary(benchmark::State& state, const std::string& folder) {
  constexpr int kSide = 96;
  const auto photos = open_dataset(folder, {.image_size = kSide, .augment = true}).train;
  const Model model = models::cnn(
      {.image_size = kSide, .classes = photos->classes(), .input = photos->input_options()});
  const Devices devices = open_devices(default_devices(1), {.threads = 1});
  Trainer trainer(plan(model, {.batch = kLoaderBatch}), devices, Adam{});
  Loader loader(photos, {.batch = kLoaderBatch, .devices = devices});
  const auto time_steps = [&](std::int64_t steps) {
    const auto start = std::chrono::steady_clock::now();
    for (std::int64_t step = 0; step < steps; ++step) {
      benchmark::DoNotOptimize(trainer.step(loader.next()).loss());
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  const std::int64_t others = loader.batches_per_epoch() - 1;
  if (others == 0) {
    throw InvalidArgument("the folder holds a single batch; give it 64 images or more");
  }
  time_steps(others + 1);
  double first = 0;
  double later = 0;
  while (state.KeepRunning()) {
    first += time_steps(1);
    later += time_steps(others) / static_cast<double>(others);
  }
  state.counters["step_seconds"] = {later, benchmark::Counter::kAvgIterations};
  state.counters["boundary_seconds"] = {first - later, benchmark::Counter::kAvgIterations};
}

}  // namespace
}  // namespace millrace::bench

int main(int argc, char** argv) {
  using namespace millrace;
  benchmark::Initialize(&argc, argv);
  if (argc != 2) {
    std::fputs("usage: loader_bench FOLDER [--benchmark_...]\n", stderr);
    return 2;
  }
  const std::string folder = argv[1];
  for (const Purpose purpose : {Purpose::train, Purpose::evaluate}) {
    benchmark::RegisterBenchmark(purpose == Purpose::train ? "train" : "evaluate",
                                 bench::time_decoding, folder, purpose)
        ->MeasureProcessCPUTime()
        ->Iterations(1);
  }
  benchmark::RegisterBenchmark("boundary", bench::time_boundary, folder)->Iterations(8);
  try {
    return benchmark::RunSpecifiedBenchmarks() > 0 ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
