// Writes the loss, gradients and running statistics of one batch, for the parity scripts. An ONNX
// file brings its own weights, and also gives the logits of an evaluation.

#include <exception>
#include <iostream>
#include <string>

#include <millrace/models.hpp>
#include <millrace/onnx.hpp>
#include <millrace/safetensors.hpp>
#include <millrace/trainer.hpp>

namespace mr = millrace;

namespace {

struct Arguments {
  std::string model;
  std::string weights;
  std::string batch;
  std::string devices;
  int replicas = 1;
  int micro_batches = 1;
  std::string output;
};

std::pair<mr::Model, mr::TensorMap> load(const Arguments& arguments, const mr::Shape& images) {
  if (arguments.model.ends_with(".onnx")) {
    const mr::OnnxModel file = mr::read_onnx(arguments.model);
    return {file.model, file.weights};
  }
  const mr::TensorMap weights = mr::read_safetensors(arguments.weights).tensors;
  return {mr::models::by_name(arguments.model, {.image_size = static_cast<int>(images.at(1)),
                                                .classes = weights.at("fc.bias").shape().at(0)}),
          weights};
}

void run(const Arguments& arguments) {
  const mr::TensorMap batch = mr::read_safetensors(arguments.batch).tensors;
  const mr::Shape& images = batch.at("images").shape();
  const auto [model, weights] = load(arguments, images);
  const mr::Devices devices = mr::open_devices(arguments.devices);
  const mr::Plan plan = mr::plan(model, {.stages = devices.size() / arguments.replicas,
                                         .replicas = arguments.replicas,
                                         .batch = images.at(0),
                                         .micro_batches = arguments.micro_batches,
                                         .optimizer_states = 0});
  mr::Trainer trainer(plan, devices, mr::Sgd{});
  trainer.set_weights(weights);
  mr::Safetensors results;
  if (arguments.model.ends_with(".onnx")) {
    results.tensors = trainer.predict({{"images", batch.at("images").view()}});
  }
  const double loss = trainer.forward_backward(mr::views_of(batch)).loss();

  results.tensors.merge(trainer.gradients());
  results.tensors["loss"] = mr::Tensor({&loss, mr::DType::float64, {}});
  for (const auto& [name, tensor] : trainer.weights()) {
    if (name.find(".running_") != std::string::npos) {
      results.tensors[name] = tensor;
    }
  }
  mr::write_safetensors(arguments.output, results);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 8) {
    std::cerr << "arguments: MODEL WEIGHTS NHWC_BATCH DEVICES REPLICAS MICRO_BATCHES OUTPUT\n";
    return 2;
  }
  try {
    run({argv[1], argv[2], argv[3], argv[4], std::stoi(argv[5]), std::stoi(argv[6]), argv[7]});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
