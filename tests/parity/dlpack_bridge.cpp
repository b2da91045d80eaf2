// A trainer behind C functions, for dlpack_parity.py.

#include <millrace/dlpack.hpp>
#include <millrace/millrace.hpp>

namespace mr = millrace;

extern "C" {

mr::Trainer* bridge_open(int rows) {
  const mr::Model model = mr::models::cnn({.image_size = 12, .channels = 3, .classes = 5});
  return new mr::Trainer(mr::plan(model, {.stages = 2, .batch = rows, .micro_batches = 1}),
                         mr::open_devices("cpu:0,cpu:1"));
}

void bridge_close(mr::Trainer* trainer) {
  delete trainer;
}

/// Null past the last parameter.
DLManagedTensor* bridge_parameter(mr::Trainer* trainer, unsigned index, bool gradients) {
  const std::vector<mr::ParameterView> views = trainer->parameters();
  const auto part = gradients ? mr::ParameterPart::gradients : mr::ParameterPart::values;
  return index < views.size() ? mr::to_dlpack(views[index], part) : nullptr;
}

/// Returns the gradients' scale.
double bridge_backward(mr::Trainer* trainer, DLManagedTensor* images, DLManagedTensor* labels) {
  trainer->forward_backward(
      {{"images", mr::from_dlpack(images)}, {"labels", mr::from_dlpack(labels)}});
  const double scale = trainer->gradient_scale();
  trainer->synchronize();
  return scale;
}

void bridge_commit(mr::Trainer* trainer) {
  trainer->commit_parameters();
}
}
