#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include <nlohmann/json.hpp>

#include <millrace/report.hpp>

#include "plan/program.hpp"
#include "report/words.hpp"
#include "support/file.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace millrace {
namespace report {
namespace {

// In nanoseconds. Perfetto drops a slice that overlaps its neighbour, and rounds what it reads.
constexpr std::int64_t kGap = 2;
constexpr std::int64_t kShortest = 4;
constexpr std::int64_t kLongestNudge = 1000;
constexpr double kLongestTraceSeconds = 1e9;

std::string json_string(std::string_view text) {
  return nlohmann::json(support::printable(text)).dump();
}

std::string microseconds(std::int64_t nanoseconds) {
  return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

struct Slice {
  int process = 0;
  int track = 0;
  std::int64_t begin = 0;
  std::int64_t duration = 0;

  [[nodiscard]] std::int64_t middle() const { return begin + duration / 2; }
};

/// One span for each action of the schedule, where collectives have cut it into several.
std::vector<Span> passes_of(const Timeline& step) {
  std::vector<Span> passes;
  std::map<std::tuple<int, int, int, Activity>, std::size_t> places;
  for (const Span& span : step.spans) {
    if (span.activity <= Activity::weight_gradient && span.stage >= 0) {
      const auto [place, fresh] = places.try_emplace(
          {span.device, span.stage, span.micro_batch, span.activity}, passes.size());
      (fresh ? passes.emplace_back(span) : passes[place->second]).end = span.end;
    }
  }
  return passes;
}

class TraceWriter {
 public:
  /// `origin` is the earliest time, because a trace has no negative ones.
  explicit TraceWriter(double origin) : origin_(origin) {}

  /// Process 0 is the system's idle process to Perfetto, so the steps take 1 and devices follow.
  static int process_of(int device) { return device + 2; }

  void name_process(int process, const std::string& name) {
    add(fmt::format(R"("ph":"M","name":"process_name","pid":{},"args":{{"name":{}}})", process,
                    json_string(name)));
    add(fmt::format(R"("ph":"M","name":"process_sort_index","pid":{0},"args":{{"sort_index":{0}}})",
                    process));
  }

  void add_step(const Timeline& step) {
    add_slice(place(1, "steps", step.start, step.start + step.step_seconds),
              step.measured ? fmt::format("step {}", step.step) : "predicted step", "step",
              fmt::format(R"("source":{})", json_string(step.source)));
    std::vector<Slice> slices;
    for (const Span& span : step.spans) {
      slices.push_back(place(process_of(span.device), span.stream, step.start + span.begin,
                             step.start + span.end));
      add_slice(slices.back(), span.name, look_of(span.activity).name, arguments(step, span));
    }
    for (std::size_t consumer = 0; consumer < slices.size(); ++consumer) {
      for (const int producer : step.spans[consumer].producers) {
        add_arrow(slices.at(producer), slices[consumer]);
      }
    }
  }

  /// A micro-batch takes a slot from its forward pass until its last backward one has ended.
  void add_memory(const std::vector<Timeline>& steps, const planning::Program& program) {
    std::map<std::pair<int, double>, std::int64_t> changes;
    for (const Timeline& step : steps) {
      for (const Span& pass : passes_of(step)) {
        const std::int64_t bytes = program.training.at(pass.stage).slot_bytes;
        if (pass.activity == Activity::forward) {
          changes[{pass.device, step.start + pass.begin}] += bytes;
        } else if (pass.activity != Activity::input_gradient) {
          changes[{pass.device, step.start + pass.end}] -= bytes;
        }
      }
    }
    std::map<int, std::int64_t> held;
    for (const auto& [where, change] : changes) {
      add(fmt::format(
          R"("ph":"C","name":"saved activations","pid":{},"ts":{},"args":{{"bytes":{}}})",
          process_of(where.first), microseconds(std::llround((where.second - origin_) * 1e9)),
          held[where.first] += change));
    }
  }

  void add_layers(const Timeline& step, const std::vector<LayerTime>& layers) {
    for (const Span& pass : passes_of(step)) {
      const auto within = [&](const LayerTime& layer) {
        return layer.stage == pass.stage &&
               (layer.pass == pass.activity ||
                (pass.activity == Activity::backward && layer.pass != Activity::forward));
      };
      double total = 0;
      for (const LayerTime& layer : layers) {
        total += within(layer) ? layer.seconds : 0;
      }
      double at = step.start + pass.begin;
      for (const LayerTime& layer : layers) {
        if (within(layer)) {
          const double begin =
              std::exchange(at, at + (pass.end - pass.begin) * layer.seconds / total);
          add_slice(place(process_of(pass.device), "layers, by the profile", begin, at),
                    layer.layer, look_of(layer.pass).name, "");
        }
      }
    }
  }

  [[nodiscard]] std::string json() const {
    return R"({"displayTimeUnit":"ms","traceEvents":[)" + events_ + "\n]}\n";
  }

 private:
  struct Track {
    int id = 0;
    std::int64_t free_from = 0;
  };

  void add(const std::string& fields) {
    events_ += events_.empty() ? "\n{" : ",\n{";
    events_ += fields;
    events_ += '}';
  }

  /// Transfers that are pure latencies overlap on one stream, which then gets more tracks.
  Slice place(int process, const std::string& stream, double begin, double end) {
    if (!(end - origin_ < kLongestTraceSeconds)) {
      support::fail("a trace cannot hold times above {} s; use a larger unit",
                    kLongestTraceSeconds);
    }
    const std::int64_t first = std::llround((begin - origin_) * 1e9);
    std::vector<Track>& tracks = tracks_[{process, stream}];
    auto track = std::find_if(tracks.begin(), tracks.end(), [&](const Track& candidate) {
      return candidate.free_from <= first + kLongestNudge;
    });
    if (track == tracks.end()) {
      track = tracks.insert(tracks.end(), {.id = next_track_++});
      const std::string name =
          tracks.size() == 1 ? stream : fmt::format("{} ({})", stream, tracks.size());
      add(fmt::format(R"("ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":{}}})",
                      process, track->id, json_string(name)));
    }
    Slice slice{process, track->id, std::max(first, track->free_from)};
    const std::int64_t last = std::llround((end - origin_) * 1e9);
    slice.duration = std::max(last - slice.begin - kGap, kShortest);
    track->free_from = slice.begin + slice.duration + kGap;
    return slice;
  }

  static std::string arguments(const Timeline& step, const Span& span) {
    std::string text = fmt::format(R"("step":{})", step.step);
    if (span.stage >= 0) {
      text += fmt::format(R"(,"stage":{})", span.stage);
    }
    if (span.micro_batch >= 0) {
      text += fmt::format(R"(,"micro_batch":{})", span.micro_batch);
    }
    if (!span.computes()) {
      text += fmt::format(R"(,"bytes":{},"from":"{}","to":"{}","exposed_seconds":{})", span.bytes,
                          place_text(span.from), place_text(span.to), span.exposed);
    }
    return text;
  }

  void add_slice(const Slice& slice, const std::string& name, const char* category,
                 const std::string& arguments) {
    add(fmt::format(
        R"("ph":"X","name":{},"cat":"{}","pid":{},"tid":{},"ts":{},"dur":{},"args":{{{}}})",
        json_string(name), category, slice.process, slice.track, microseconds(slice.begin),
        microseconds(slice.duration), arguments));
  }

  /// Each end binds to the slice around its time, and the start must come first.
  void add_arrow(const Slice& from, const Slice& to) {
    const bool in_order = from.middle() < to.middle();
    const std::int64_t start = in_order ? from.middle() : from.begin + 1;
    const std::int64_t finish = in_order ? to.middle() : to.begin + to.duration - 1;
    if (start >= finish) {
      return;  // The clocks of two devices disagree by more than both spans last.
    }
    const auto add_end = [&](const char* phase, const Slice& slice, std::int64_t time) {
      add(fmt::format(R"({},"name":"data","cat":"flow","id":{},"pid":{},"tid":{},"ts":{})", phase,
                      next_arrow_, slice.process, slice.track, microseconds(time)));
    };
    add_end(R"("ph":"s")", from, start);
    add_end(R"("ph":"f","bp":"e")", to, finish);
    ++next_arrow_;
  }

  double origin_;
  std::string events_;
  std::map<std::pair<int, std::string>, std::vector<Track>> tracks_;
  int next_track_ = 1'000'000;  // Perfetto takes a thread with a process's number for its main one.
  std::int64_t next_arrow_ = 1;
};

TraceWriter trace_of(const std::vector<Timeline>& steps,
                     const std::vector<std::string>& device_names) {
  double origin = steps.empty() ? 0 : steps.front().start;
  for (const Timeline& step : steps) {
    origin = std::min(origin, step.start);
    for (const Span& span : step.spans) {
      origin = std::min(origin, step.start + span.begin);
    }
  }
  report::TraceWriter writer(origin);
  if (!steps.empty()) {
    const Timeline& first = steps.front();
    writer.name_process(1, (first.measured ? "measured: " : "predicted: ") + first.source);
    for (int device = 0; device < std::ssize(first.devices); ++device) {
      const bool named = device < std::ssize(device_names);
      writer.name_process(
          report::TraceWriter::process_of(device),
          report::place_text(device) + (named ? " (" + device_names[device] + ")" : ""));
    }
  }
  for (const Timeline& step : steps) {
    writer.add_step(step);
  }
  return writer;
}

}  // namespace
}  // namespace report

void write_trace(const std::string& path, const std::vector<Timeline>& steps,
                 const std::vector<std::string>& device_names) {
  support::replace_file(path, report::trace_of(steps, device_names).json());
}

void write_trace(const std::string& path, const std::vector<Timeline>& steps, const Study& study) {
  report::TraceWriter writer = report::trace_of(steps, study.device_names);
  if (study.has_model) {
    writer.add_memory(steps, study.plan.program());
  }
  for (const Timeline& step : steps) {
    writer.add_layers(step, study.layers);
  }
  support::replace_file(path, writer.json());
}

}  // namespace millrace
