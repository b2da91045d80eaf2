// Gives a pretrained ResNet-18 a new classifier, trains that alone, and saves the result.
//
//   fine_tuning                  with random weights and synthetic images as stand-ins
//   fine_tuning WEIGHTS FOLDER   with torchvision's or timm's safetensors, on photos by class

#include <cmath>
#include <cstdio>

#include <millrace/millrace.hpp>

namespace mr = millrace;

int main(int argc, char** argv) try {
  if (argc != 1 && argc != 3) {
    std::fputs("usage: fine_tuning [WEIGHTS FOLDER]\n", stderr);
    return 2;
  }
  const bool real = argc == 3;
  const int size = real ? 224 : 32;
  const auto data = real ? mr::open_dataset(argv[2], {.image_size = size, .augment = true}).train
                         : mr::synthetic_dataset({.rows = 384, .image_size = size, .classes = 4});
  const mr::TensorMap pretrained = real ? mr::read_weights(argv[1]).models.front()
                                        : mr::initial_weights(mr::models::resnet18({}), 1);

  // Frozen layers run forwards only.
  const mr::Model model = mr::models::resnet18(
      {.image_size = size, .classes = data->classes(), .input = data->input_options()});
  const mr::ParameterGroup body{.names = {"conv1", "bn1", "layer*"}, .frozen = true};
  mr::Trainer trainer(mr::plan(model, {.batch = 16, .parameter_groups = {body}}),
                      mr::open_devices(mr::default_devices(1)), mr::Adam{.lr = 3e-3});

  // The stored classifier has 1,000 classes. The model's keeps its initial values instead.
  trainer.set_weights(pretrained, {.skip = {"fc"}});

  double loss = 0;
  for (const mr::Batch& batch : mr::Loader(data, {.batch = 16})) {
    const mr::StepResult step = trainer.step(batch);
    loss = step.index() == 1 ? step.loss() : 0.8 * loss + 0.2 * step.loss();
    std::printf("step %ld: recent loss %.3f\n", step.index(), loss);
  }
  trainer.save_weights("tuned.safetensors");        // For torchvision's resnet18(num_classes=...).
  return loss < std::log(data->classes()) ? 0 : 1;  // Better than guessing.
} catch (const mr::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
