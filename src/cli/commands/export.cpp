#include "cli/flags/groups.hpp"
#include "cli/report.hpp"

namespace millrace::cli {
namespace {

Report run_export(const Request& request, Console& console) {
  ClassifierOptions options = request.classifier;
  options.purpose = Purpose::evaluate;
  options.on_warning = console.warning_handler();
  export_classifier(options, request.output.onnx);
  console.line("saved the model to " + request.output.onnx);
  return {.json = {{"output", request.output.onnx}}};
}

}  // namespace

Command export_command(Request& request) {
  FlagGroup model = model_flags(request);
  std::erase_if(model.flags, [](const Flag& flag) {
    return flag.name != "--model" && flag.name != "--weights" && flag.name != "--image-size";
  });
  const Flag output = text_flag("--output", "FILE", request.output.onnx, "The ONNX file to write");
  return {"export",
          "Write trained weights and their network as an ONNX file",
          {model, output_flags(request, {output})},
          {"millrace export --weights cnn.safetensors --output cnn.onnx"},
          run_export};
}

}  // namespace millrace::cli
