// Trains a small CNN over two pipeline stages, scores it and saves its weights.
//
//   minimal          on synthetic images
//   minimal FOLDER   on 28 x 28 grey images of ten classes, such as Fashion-MNIST

#include <cstdio>

#include <millrace/millrace.hpp>

namespace mr = millrace;

namespace {

mr::Splits synthetic_data() {
  return {.train = mr::synthetic_dataset({.image_size = 28, .channels = 1, .classes = 10})};
}

double accuracy(mr::Trainer& trainer, const std::shared_ptr<const mr::Dataset>& data) {
  double correct = 0;
  for (const mr::Batch& batch : mr::Loader(data, {.purpose = mr::Purpose::evaluate})) {
    correct += static_cast<double>(trainer.evaluate(batch).correct);
  }
  return correct / static_cast<double>(data->rows());
}

}  // namespace

int main(int argc, char** argv) try {
  const mr::Splits data = argc > 1 ? mr::open_dataset(argv[1]) : synthetic_data();
  const mr::Model model = mr::models::cnn(
      {.image_size = 28, .channels = 1, .classes = 10, .input = data.train->input_options()});
  const mr::Plan plan = mr::plan(model, {.stages = 2, .batch = 32, .micro_batches = 4});

  // GPUs if there are any, else the CPU. Both stages share a GPU if there is only one.
  mr::Trainer trainer(plan, mr::open_devices(mr::default_devices(2)), mr::Adam{.lr = 1e-3});
  for (const mr::Batch& batch : mr::Loader(data.train, {.batch = 32})) {
    const mr::StepResult step = trainer.step(batch);  // Enqueues and returns.
    if (step.index() % 16 == 0) {
      std::printf("step %ld: loss %.3f\n", step.index(), step.loss());  // Waits for this step.
    }
  }

  const double score = accuracy(trainer, data.test ? data.test : data.train);
  std::printf("accuracy %.3f\n", score);
  trainer.save_weights("cnn.safetensors");  // In PyTorch's names and layouts.
  return score > 0.8 ? 0 : 1;
} catch (const mr::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
