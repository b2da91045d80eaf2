#include "nn/layers/weighted.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

class Linear final : public Weighted {
 public:
  Linear(const Shape& input, const LinearOptions& options)
      : shape_{positions_of(input), input.back(), options.features} {
    if (options.features < 1) {
      support::fail("it has {} outputs; set `features` to 1 or more", options.features);
    }
    Shape output = input;
    output.back() = options.features;
    const Shape weight{shape_.outputs, shape_.inputs};
    describe(output, {"weight", weight, {shape_.inputs, 1}, element_count(weight)}, options.bias,
             element_count(output));
    declare().recipe = options;
  }

 private:
  void multiply(const Pass& pass, PassKind kind, const void* first, const void* second,
                void* result) const override {
    pass.ops->run(core::Linear{
        {pass.rows * shape_.rows, shape_.inputs, shape_.outputs}, kind, first, second, result});
  }

  core::LinearShape shape_;
};

}  // namespace
}  // namespace nn

Value Model::linear(const std::string& name, Value x, const LinearOptions& options) {
  return nn::append_layer<nn::Linear>(*network_, name, x, options);
}

}  // namespace millrace
