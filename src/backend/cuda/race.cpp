#include "backend/cuda/race.hpp"

#include "backend/cuda/fastest.hpp"

namespace millrace::cuda {

std::size_t race(CudaDevice& device, core::Stream& stream,
                 const std::vector<std::function<void()>>& ways) {
  constexpr int kCallsInAGraph = 4;
  std::vector<std::function<void()>> runs;
  std::vector<std::unique_ptr<core::Event>> marks;
  marks.push_back(device.create_event(core::EventKind::timing));
  for (const std::function<void()>& way : ways) {
    marks.push_back(device.create_event(core::EventKind::timing));
    std::function<void()>& run = runs.emplace_back([&way] {
      for (int call = 0; call < kCallsInAGraph; ++call) {
        way();
      }
    });
    try {
      run = [&stream, graph = std::shared_ptr(stream.capture(run))] { stream.launch(*graph); };
    } catch (const DeviceError&) {
      continue;  // A step could not capture it either, so it is timed as that would run it.
    }
  }
  return choose_fastest(ways.size(), [&](const std::vector<std::size_t>& field) {
    runs[field.back()]();  // Keeps the GPU busy while the host enqueues what is timed.
    stream.record(*marks[0]);
    for (std::size_t place = 0; place < field.size(); ++place) {
      runs[field[place]]();
      stream.record(*marks[place + 1]);
    }
    stream.synchronize();
    std::vector<double> seconds;
    for (std::size_t place = 0; place < field.size(); ++place) {
      seconds.push_back(marks[place + 1]->seconds_since(*marks[place]));
    }
    return seconds;
  });
}

}  // namespace millrace::cuda
