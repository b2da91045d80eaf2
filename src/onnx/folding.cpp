#include "onnx/folding.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "support/text.hpp"

namespace millrace::onnx_io {
namespace {

const Known& operand(const Operands& inputs, std::size_t index) {
  if (index >= inputs.size() || !inputs[index]) {
    support::fail("its input {} is missing", index);
  }
  return *inputs[index];  // NOLINT(*-unchecked-optional-access)
}

void require_few_axes(const Shape& list) {
  if (list.size() > kMaxRank) {
    support::fail("it names {} axes, and the limit is {}", list.size(), kMaxRank);
  }
}

void require_small(const Shape& shape) {
  require_few_axes(shape);
  if (element_count(shape) > kMaxConstantElements) {
    support::fail("a constant has the shape {}, past the limit of {} elements", to_string(shape),
                  kMaxConstantElements);
  }
}

/// Each element is `value` of its coordinates.
Known generate(const Shape& shape, bool whole, const std::function<double(Shape)>& value) {
  require_small(shape);
  Known result{shape, std::vector<double>(element_count(shape)), whole};
  Shape at(shape.size());
  for (double& element : result.values) {
    element = value(at);
    for (std::size_t axis = at.size(); axis-- > 0 && ++at[axis] == shape[axis];) {
      at[axis] = 0;
    }
  }
  return result;
}

/// With broadcasting: leading coordinates are dropped, and an axis of size 1 takes any.
double element(const Known& known, const Shape& at) {
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < known.shape.size(); ++axis) {
    const std::int64_t size = known.shape[axis];
    const std::int64_t index = size == 1 ? 0 : at[at.size() - known.shape.size() + axis];
    if (index < 0 || index >= size) {
      support::fail("the index {} is out of range for {}", index, to_string(known.shape));
    }
    offset = offset * size + index;
  }
  return known.values[offset];
}

Shape broadcast(Shape a, Shape b) {
  const std::size_t rank = std::max(a.size(), b.size());
  a.insert(a.begin(), rank - a.size(), 1);
  b.insert(b.begin(), rank - b.size(), 1);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    a[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return a;
}

std::int64_t to_integer(double value) {
  return std::isnan(value) ? 0 : static_cast<std::int64_t>(std::clamp(value, -0x1p62, 0x1p62));
}

std::optional<Known> fold_arithmetic(const Node& node, const Operands& inputs) {
  using Function = double (*)(double, double, double);
  static const std::map<std::string, Function> functions{
      {"Add", [](double a, double b, double) { return a + b; }},
      {"Sub", [](double a, double b, double) { return a - b; }},
      {"Mul", [](double a, double b, double) { return a * b; }},
      {"Div", [](double a, double b, double) { return a / b; }},
      {"Neg", [](double a, double, double) { return -a; }},
      {"Floor", [](double a, double, double) { return std::floor(a); }},
      {"Ceil", [](double a, double, double) { return std::ceil(a); }},
      {"Sqrt", [](double a, double, double) { return std::sqrt(a); }},
      {"Equal", [](double a, double b, double) { return a == b ? 1.0 : 0.0; }},
      {"Where", [](double a, double b, double c) { return a != 0 ? b : c; }},
      {"Cast", [](double a, double, double) { return a; }}};
  const auto found = functions.find(node.type());
  if (found == functions.end()) {
    return std::nullopt;
  }
  Shape shape = operand(inputs, 0).shape;
  for (std::size_t i = 1; i < inputs.size(); ++i) {
    shape = broadcast(shape, operand(inputs, i).shape);
  }
  const bool whole = node.type() == "Cast"
                         ? !is_real(node.integer("to", 0))
                         : node.type() == "Equal" || operand(inputs, inputs.size() - 1).whole;
  return generate(shape, whole, [&](const Shape& at) {
    const auto input = [&](std::size_t i) {
      return i < inputs.size() ? element(operand(inputs, i), at) : 0;
    };
    const double value = found->second(input(0), input(1), input(2));
    return whole ? std::trunc(value) : static_cast<float>(value);
  });
}

Known fold_gather(const Node& node, const Known& data, const Known& indices) {
  const auto axis =
      static_cast<std::ptrdiff_t>(axis_of(node.integer("axis", 0), data.shape.size()));
  Shape shape = data.shape;
  shape.insert(shape.erase(shape.begin() + axis), indices.shape.begin(), indices.shape.end());
  return generate(shape, data.whole, [&](Shape at) {
    const auto first = at.begin() + axis;
    const auto end = first + std::ssize(indices.shape);
    const std::int64_t index = to_integer(element(indices, Shape(first, end)));
    at.insert(at.erase(first, end), index < 0 ? index + data.shape[axis] : index);
    return element(data, at);
  });
}

Known fold_concat(const Node& node, const Operands& inputs) {
  Shape shape = operand(inputs, 0).shape;
  const std::size_t axis = axis_of(node.integer("axis", 0), shape.size());
  Shape starts;
  shape[axis] = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Shape& part = operand(inputs, i).shape;
    require_support(part.size() == shape.size(), "joining tensors of different ranks");
    starts.push_back(shape[axis]);
    shape[axis] += small(part[axis]);
  }
  return generate(shape, operand(inputs, 0).whole, [&](Shape at) {
    const auto part = std::ranges::upper_bound(starts, at[axis]) - starts.begin() - 1;
    at[axis] -= starts[part];
    return element(operand(inputs, part), at);
  });
}

Known fold_slice(const Operands& inputs) {
  const Known& data = operand(inputs, 0);
  const std::vector<Range> ranges = slice_ranges(data.shape, inputs);
  Shape shape(ranges.size());
  std::ranges::transform(ranges, shape.begin(), &Range::count);
  return generate(shape, data.whole, [&](Shape at) {
    for (std::size_t axis = 0; axis < at.size(); ++axis) {
      at[axis] = ranges[axis].first + at[axis] * ranges[axis].step;
    }
    return element(data, at);
  });
}

Known fold_transpose(const Node& node, const Known& data) {
  Shape order(data.shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  const Shape asked = node.integers("perm", order);
  require_support(std::ranges::is_permutation(asked, order), "this order of axes");
  Shape shape;
  for (const std::int64_t axis : asked) {
    shape.push_back(data.shape[axis]);
  }
  return generate(shape, data.whole, [&](const Shape& at) {
    Shape from(at.size());
    for (std::size_t axis = 0; axis < at.size(); ++axis) {
      from[asked[axis]] = at[axis];
    }
    return element(data, from);
  });
}

Known fold_range(const Operands& inputs) {
  const auto scalar = [&](std::size_t i) { return element(operand(inputs, i), Shape(kMaxRank)); };
  const std::int64_t count = to_integer(std::ceil((scalar(1) - scalar(0)) / scalar(2)));
  return generate({std::max<std::int64_t>(count, 0)}, operand(inputs, 0).whole,
                  [&](Shape at) { return scalar(0) + static_cast<double>(at[0]) * scalar(2); });
}

Shape reshape_target(const Node& node, const Shape& shape, Shape target) {
  const auto free = std::ranges::find(target, -1);
  for (std::size_t axis = 0; axis < std::min(target.size(), shape.size()); ++axis) {
    const bool copies = target[axis] == 0 && node.integer("allowzero", 0) == 0;
    target[axis] = copies ? shape[axis] : target[axis];
  }
  if (free != target.end()) {
    *free = 1;
    *free = element_count(shape) / std::max<std::int64_t>(element_count(target), 1);
  }
  return target;
}

}  // namespace

Shape Known::integers() const {
  Shape numbers(values.size());
  std::ranges::transform(values, numbers.begin(), to_integer);
  return numbers;
}

Known to_known(const Tensor& tensor) {
  require_small(tensor.shape());
  const DType dtype = tensor.dtype();
  Known known{tensor.shape(), {}, dtype == DType::uint8 || dtype == DType::int32};
  if (dtype == DType::int64) {
    return {tensor.shape(),
            list_of({tensor.values<std::int64_t>().begin(), tensor.values<std::int64_t>().end()})
                .values};
  }
  const Tensor floats = to_float32(tensor.view());
  known.values.assign(floats.values<float>().begin(), floats.values<float>().end());
  return known;
}

Known list_of(const Shape& numbers) {
  return generate({std::ssize(numbers)}, true,
                  [&](Shape at) { return static_cast<double>(numbers[at[0]]); });
}

Known expanded(const Known& data, const Shape& shape) {
  return generate(broadcast(data.shape, shape), data.whole,
                  [&](const Shape& at) { return element(data, at); });
}

std::optional<Known> fold(const Node& node, const Operands& inputs) {
  const std::string& type = node.type();
  if (type == "Gather") {
    return fold_gather(node, operand(inputs, 0), operand(inputs, 1));
  }
  if (type == "Concat") {
    return fold_concat(node, inputs);
  }
  if (type == "Slice") {
    return fold_slice(inputs);
  }
  if (type == "Transpose") {
    return fold_transpose(node, operand(inputs, 0));
  }
  if (type == "Range") {
    return fold_range(inputs);
  }
  if (type == "Expand") {
    return expanded(operand(inputs, 0), operand(inputs, 1).integers());
  }
  return fold_arithmetic(node, inputs);
}

Shape reshaped(const Node& node, const Shape& shape, const std::optional<Known>& argument) {
  const std::string& type = node.type();
  const Shape numbers = argument ? argument->integers() : node.integers("axes");
  require_few_axes(numbers);
  Shape result = shape;
  if (type == "Reshape") {
    result = reshape_target(node, shape, numbers);
  } else if (type == "Flatten") {
    const auto split =
        shape.begin() + static_cast<std::ptrdiff_t>(axis_of(node.integer("axis", 1), shape.size()));
    result = {element_count({shape.begin(), split}), element_count({split, shape.end()})};
  } else if (type == "Squeeze") {
    for (const std::int64_t axis : numbers) {
      result[axis_of(axis, shape.size())] = -1;
    }
    std::erase(result, numbers.empty() ? 1 : -1);
  } else {
    result.assign(shape.size() + numbers.size(), -1);
    for (const std::int64_t axis : numbers) {
      result[axis_of(axis, result.size())] = 1;
    }
    for (const std::int64_t size : shape) {
      *std::ranges::find(result, -1) = size;
    }
  }
  if (result.size() > kMaxRank || element_count(result) != element_count(shape)) {
    support::fail("{} cannot become {}", to_string(shape), to_string(result));
  }
  return result;
}

std::vector<Range> slice_ranges(const Shape& shape, const Operands& inputs) {
  const Shape starts = operand(inputs, 1).integers();
  const auto given = [&](std::size_t index, Shape otherwise) {
    if (index < inputs.size() && inputs[index]) {
      otherwise = operand(inputs, index).integers();
    }
    require_support(otherwise.size() == starts.size(), "a slice whose lists differ in length");
    return otherwise;
  };
  Shape in_order(starts.size());
  std::iota(in_order.begin(), in_order.end(), 0);
  const Shape ends = given(2, {});
  const Shape axes = given(3, in_order);
  const Shape steps = given(4, Shape(starts.size(), 1));
  std::vector<Range> ranges;
  for (const std::int64_t size : shape) {
    ranges.push_back({0, size});
  }
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const std::size_t axis = axis_of(axes[i], shape.size());
    const std::int64_t size = shape[axis];
    const std::int64_t step = small(steps[i]);
    require_support(step != 0, "a slice with a step of 0");
    const std::int64_t least = step > 0 ? 0 : -1;
    const auto place = [&](std::int64_t index) {
      return std::clamp(index < 0 ? index + size : index, least, size + least);
    };
    const std::int64_t span = place(ends[i]) - place(starts[i]);
    ranges[axis] = {place(starts[i]),
                    std::max<std::int64_t>((span + step - (step > 0 ? 1 : -1)) / step, 0), step};
  }
  return ranges;
}

}  // namespace millrace::onnx_io
