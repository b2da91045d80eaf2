#include "train/pass_rig.hpp"

#include <algorithm>
#include <cstring>

#include "core/float16.hpp"

namespace millrace::training {
namespace {

/// Byte offsets of a cell and of the guards on its two sides.
struct Place {
  std::int64_t first = 0;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t last = 0;
};

/// A guard takes the overrun of a whole block of threads, or of as many rows again.
std::vector<Place> places_of(const Frame& frame) {
  constexpr std::int64_t kLeastGuard = 4096;
  constexpr std::int64_t kMostGuard = 1 << 20;
  std::vector<Place> places;
  for (const Cell& cell : frame.cells) {
    const std::int64_t bytes = std::ssize(cell.value.bytes());
    const std::int64_t first = places.empty() ? 0 : places.back().last;
    const std::int64_t end = first + core::kAlignment + bytes;
    const std::int64_t last = end + std::clamp(bytes, kLeastGuard, kMostGuard);
    places.push_back({first, end - bytes, end, core::round_up(last, core::kAlignment)});
  }
  return places;
}

void bind_cell(nn::Pass& pass, Part part, void* data) {
  switch (part) {
    case Part::input:
      return pass.inputs.push_back(data);
    case Part::saved:
      return pass.saved.push_back(data);
    case Part::parameter:
      return pass.parameters.push_back(static_cast<float*>(data));
    case Part::statistic:
      return pass.statistics.push_back(static_cast<float*>(data));
    case Part::input_gradient:
      return pass.input_gradients.push_back(data);
    case Part::parameter_gradient:
      return pass.gradients.push_back(static_cast<float*>(data));
    case Part::output_gradient:
      pass.output_gradient.first = data;
      return;
    case Part::workspace:
      pass.workspace = data;
      return;
    case Part::key:
      pass.key = static_cast<const core::RandomKey*>(data);
      return;
    default:
      pass.output = data;
  }
}

}  // namespace

const Cell* Frame::find(Part part, std::size_t index) const {
  const auto found = std::find_if(cells.begin(), cells.end(), [&](const Cell& cell) {
    return cell.part == part && cell.index == index;
  });
  return found == cells.end() ? nullptr : &*found;
}

PassResult PassRig::run(const nn::Layer& layer, const PassCall& call, Frame frame) {
  const std::vector<Place> places = places_of(frame);
  reserve(places.back().last);
  nn::Pass pass{.mode = call.mode,
                .rows = frame.rows,
                .device = &device_.info(),
                .stream = stream_.get(),
                .precision = precision_};
  for (std::size_t i = 0; i < places.size(); ++i) {
    const Cell& cell = frame.cells[i];
    // Guards differ, so that a stray copy from one to another shows.
    std::fill_n(reinterpret_cast<std::uint16_t*>(before_.get() + places[i].first),
                (places[i].last - places[i].first) / 2,
                static_cast<std::uint16_t>((call.nan_guards ? 0xFF81 : 0x3F00) + i % 126));
    std::ranges::copy(cell.value.bytes(), before_.get() + places[i].begin);
    bind_cell(pass, cell.part, cell.present ? arena_.get() + places[i].begin : nullptr);
  }
  execute(layer, call, pass, places.back().last);

  const auto changed = [&](std::int64_t begin, std::int64_t end) {
    return std::memcmp(before_.get() + begin, after_.get() + begin, end - begin) != 0;
  };
  std::string stray;
  for (std::size_t i = 0; i < places.size(); ++i) {
    Cell& cell = frame.cells[i];
    std::copy(after_.get() + places[i].begin, after_.get() + places[i].end,
              cell.value.bytes().begin());
    if (stray.empty() && changed(places[i].first, places[i].begin)) {
      stray = "before the start of " + cell.name;
    } else if (stray.empty() && changed(places[i].end, places[i].last)) {
      stray = "past the end of " + cell.name;
    }
  }
  return {std::move(frame), stray};
}

void PassRig::reserve(std::int64_t bytes) {
  if (bytes > capacity_) {
    arena_ = device_.allocate(bytes);
    before_ = device_.allocate_pinned(bytes);
    after_ = device_.allocate_pinned(bytes);
    capacity_ = bytes;
  }
}

void PassRig::execute(const nn::Layer& layer, const PassCall& call, const nn::Pass& pass,
                      std::int64_t bytes) {
  const auto enqueue = [&] { layer.run(call.kind, pass); };
  const std::unique_ptr<core::Graph> graph = call.graph ? stream_->capture(enqueue) : nullptr;
  stream_->upload(arena_.get(), before_.get(), bytes);
  if (graph) {
    stream_->launch(*graph);
  } else {
    enqueue();
  }
  stream_->download(after_.get(), arena_.get(), bytes);
  stream_->synchronize();
}

Tensor to_activations(const TensorView& values, Precision precision) {
  Tensor wide = to_float32(values);
  if (precision != Precision::bf16) {
    return wide;
  }
  Tensor narrow(DType::bfloat16, values.shape);
  std::ranges::transform(wide.values<float>(),
                         reinterpret_cast<std::uint16_t*>(narrow.bytes().data()),
                         core::to_bfloat16);
  return narrow;
}

std::vector<core::RowScore> score_on(core::Device& device, Precision precision,
                                     const nn::Layer& loss, const TensorView& prediction,
                                     const TensorView& target, std::int64_t rows) {
  PassRig rig(device, precision);
  std::vector<core::RowScore> scores(prediction.shape[0]);
  for (std::int64_t first = 0; first < std::ssize(scores); first += rows) {
    const std::int64_t count = std::min(rows, std::ssize(scores) - first);
    const std::int64_t workspace = loss.signature().workspace.in(precision).bytes(count);
    const PassResult result =
        rig.run(loss, {.mode = core::Mode::evaluate},
                {count,
                 {{.value = to_activations(prediction.slice(first, count), precision)},
                  {.index = 1, .value = Tensor(target.slice(first, count))},
                  {.part = Part::scores, .value = Tensor(DType::int32, {count, 2})},
                  {.part = Part::input_gradient, .present = false},
                  {.part = Part::workspace, .value = Tensor(DType::uint8, {workspace})}}});
    std::ranges::copy(result.frame.find(Part::scores)->value.bytes(),
                      reinterpret_cast<std::byte*>(&scores[first]));
  }
  return scores;
}

}  // namespace millrace::training
