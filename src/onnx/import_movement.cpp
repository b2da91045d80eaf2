// The operators that move, drop or average pixels and channels.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "onnx/import.hpp"
#include "support/text.hpp"

namespace millrace::onnx_io {

Term Importer::pool(const Node& node) {
  const View x = image(node.input(0));
  const Margins pads = padding_of(node);
  const Size2d dilation = pair_of(node, "dilations", 1);
  require_support(pads.top == pads.bottom && pads.left == pads.right && dilation.height == 1 &&
                      dilation.width == 1,
                  "pooling that is dilated or unevenly padded");
  const PoolOptions options{pair_of(node, "kernel_shape", 0),
                            pair_of(node, "strides", 1),
                            {pads.top, pads.left},
                            node.integer("ceil_mode", 0) != 0};
  if (node.type() == "MaxPool") {
    return like(x, model_.max_pool(new_name("max_pool"), x.value, options));
  }
  require_support(node.integer("count_include_pad", 0) != 0 || (pads.top == 0 && pads.left == 0),
                  "average pooling with count_include_pad=False");
  const bool moves_nothing = options.kernel.height == 1 && options.kernel.width == 1 &&
                             options.stride.height == 1 && options.stride.width == 1 &&
                             pads.top == 0 && pads.left == 0;
  return moves_nothing ? x
                       : like(x, model_.average_pool(new_name("average_pool"), x.value, options));
}

/// The result stays an image of one pixel, which convolutions and linear layers both take.
Term Importer::mean(const Node& node) {
  const View x = placed(node.input(0));
  std::set<std::size_t> axes;
  for (const std::int64_t axis :
       node.has_input(1)
           ? known(node.input(1)).integers()
           : node.integers("axes", node.type() == "ReduceMean" ? Shape{} : Shape{2, 3})) {
    axes.insert(axis_of(axis, x.dims.size()));
  }
  require_support(axes == std::set<std::size_t>{2, channel_axis(x) == 1 ? 3U : 1U},
                  "a mean over anything but the height and the width");
  View result = like(x, model_.average_pool(new_name("mean"), x.value,
                                            {.kernel = {small(x.row[0]), small(x.row[1])}}));
  if (node.integer("keepdims", 1) == 0) {
    result.dims = {rows_, result.row.back()};
  }
  return result;
}

Term Importer::concat(const Node& node) {
  const View first = placed(node.input(0));
  std::vector<Value> parts;
  for (int i = 0; i < node.inputs(); ++i) {
    const View x = placed(node.input(i));
    require_support(axis_of(node.integer("axis", 0), x.dims.size()) == channel_axis(x),
                    "joining along another axis than the channels");
    parts.push_back(x.value);
  }
  return parts.size() == 1 ? first : like(first, model_.concat(new_name("concat"), parts));
}

Term Importer::transpose(const Node& node) {
  if (const auto* tensor = std::get_if<Stored>(&term(node.input(0)))) {
    require_support(tensor->dims.size() == 2 && node.integers("perm", {1, 0}) == Shape{1, 0} &&
                        (tensor->transposed || tensor->dims == shape_of(*tensor->tensor)),
                    "transposing a weight that is no matrix");
    return Stored{
        tensor->tensor, tensor->name, {tensor->dims[1], tensor->dims[0]}, !tensor->transposed};
  }
  const View x = placed(node.input(0));
  const bool to_last = channel_axis(x) == 1;
  const Shape order = to_last ? Shape{0, 2, 3, 1} : Shape{0, 3, 1, 2};
  require_support(x.dims.size() == 4 && node.integers("perm") == order,
                  "a transposition other than between channels first and channels last");
  return View{
      x.value, x.row, {rows_, x.dims[order[1]], x.dims[order[2]], x.dims[order[3]]}, to_last};
}

/// The newer exporter reshapes some tensors by gathering all their elements in order.
Term Importer::gather(const Node& node) {
  View x = view(node.input(0));
  const Known indices = known(node.input(1));
  Shape in_order(indices.values.size());
  std::iota(in_order.begin(), in_order.end(), 0);
  require_support(x.dims == Shape{std::ssize(in_order)} && indices.integers() == in_order,
                  "the operator Gather");
  x.dims = indices.shape;
  return x;
}

View Importer::with_margins(const View& x, const Margins& margins) {
  if (margins.top == 0 && margins.bottom == 0 && margins.left == 0 && margins.right == 0) {
    return x;
  }
  return like(x, model_.pad(new_name("pad"), x.value, margins));
}

Term Importer::slice(const Node& node) {
  const View x = image(node.input(0));
  const std::vector<Range> kept = slice_ranges(x.dims, operands(node, 1));
  require_support(kept[0].count == rows_ && kept[1].count == x.dims[1] &&
                      std::ranges::all_of(kept, [](const Range& range) { return range.step == 1; }),
                  "a slice other than a crop of the height and the width");
  const auto after = [&](int axis) {
    return small(kept[axis].first + kept[axis].count - x.dims[axis]);
  };
  return with_margins(x, {small(-kept[2].first), after(2), small(-kept[3].first), after(3)});
}

Term Importer::pad(const Node& node) {
  const View x = image(node.input(0));
  const Shape pads = known(node.input(1)).integers();
  require_support(node.text("mode", "constant") == "constant" && !node.has_input(3) &&
                      (!node.has_input(2) || known(node.input(2)).values == std::vector{0.0}) &&
                      pads.size() == 8 && (pads[0] | pads[1] | pads[4] | pads[5]) == 0,
                  "padding other than with zeros around the height and the width");
  return with_margins(x, {small(pads[2]), small(pads[6]), small(pads[3]), small(pads[7])});
}

Term Importer::resize(const Node& node) {
  const View x = image(node.input(0));
  const std::string mode = node.text("mode", "nearest");
  const std::string places = node.text("coordinate_transformation_mode", "half_pixel");
  const bool by_factors = !node.has_input(3);
  Known sizes = known(node.input(by_factors ? 2 : 3));
  require_support(sizes.values.size() == 4 && node.attribute("axes") == nullptr &&
                      node.text("keep_aspect_ratio_policy", "stretch") == "stretch",
                  "this way of giving a size");
  for (std::size_t axis = 0; by_factors && axis < 4; ++axis) {
    double& size = sizes.values[axis] *= static_cast<double>(x.dims[axis]);
    require_support(size == std::floor(size) || places == "align_corners",
                    "a scale factor that leaves part of a pixel (give a size instead)");
  }
  const Shape to = sizes.integers();
  const bool nearest = mode == "nearest" && places == "asymmetric" &&
                       node.text("nearest_mode", "round_prefer_floor") == "floor";
  const bool bilinear = mode == "linear" && node.integer("antialias", 0) == 0 &&
                        (places == "half_pixel" || places == "align_corners" ||
                         (places == "pytorch_half_pixel" && std::min(to[2], to[3]) > 1));
  require_support(to[0] == rows_ && to[1] == x.dims[1] && (nearest || bilinear),
                  fmt::format("resizing in the mode {} ({})", mode, places));
  const Resizing kind = nearest                     ? Resizing::nearest
                        : places == "align_corners" ? Resizing::bilinear_aligned
                                                    : Resizing::bilinear;
  return like(x, model_.resize(new_name("resize"), x.value, {small(to[2]), small(to[3])}, kind));
}

Term Importer::dropout(const Node& node) {
  const View x = placed(node.input(0));
  const std::vector<double> ratio = node.has_input(1)
                                        ? known(node.input(1)).values
                                        : std::vector<double>{node.real("ratio", 0.5F)};
  require_support(ratio.size() == 1, "several probabilities");
  return ratio[0] == 0
             ? x
             : like(x, model_.dropout(new_name("dropout"), x.value, static_cast<float>(ratio[0])));
}

}  // namespace millrace::onnx_io
