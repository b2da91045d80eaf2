#include "cli/outputs.hpp"

#include <cstring>
#include <filesystem>

#include <millrace/safetensors.hpp>
#include <millrace/schedule.hpp>

#include "cli/text.hpp"
#include "cli/values.hpp"

namespace millrace::cli {
namespace {

/// A flag and its file. What kind of file an output is goes by its flag, too.
struct NamedFile {
  std::string flag;
  std::string path;
};

bool holds_schedule(const std::string& path) {
  try {
    static_cast<void>(read_schedule(path));
    return true;
  } catch (const InvalidArgument&) {
    return false;
  }
}

/// The flag that writes files like this one. "--log" stands for any other text, to which a log can
/// be appended without harm, and "" for the rest.
std::string writer_of(const std::string& path) {
  const std::string head = support::InputFile(path).head(1 << 20);
  const auto has = [&](const char* mark) { return head.find(mark) != std::string::npos; };
  if (head.substr(0, 8).find('\0') != std::string::npos) {  // Safetensors start with a size.
    if (has("\"millrace.checkpoint.")) {
      return "--checkpoint";
    }
    return has(".weight\":{") ? "--save" : (has("\"logits\":{") ? "--save-outputs" : "");
  }
  for (const auto& [flag, start] : {std::pair{"--trace", "{\"displayTimeUnit\""},
                                    {"--report", "<!DOCTYPE html>"},
                                    {"--csv", "kind,schedule,"}}) {
    if (head.starts_with(start)) {
      return flag;
    }
  }
  if (head.starts_with('{') && has("\"launch_seconds\"")) {
    return "--save-profile";
  }
  if (holds_schedule(path)) {
    return "--save-schedule";
  }
  return head.find('\0') == std::string::npos ? "--log" : "";
}

void add_members(const Request& request, const NamedFile& file, std::vector<NamedFile>& files) {
  for (int member = 0; !file.path.empty() && member < std::min(request.ensemble, 1024); ++member) {
    files.push_back({file.flag, member_path(file.path, member)});
  }
}

std::vector<NamedFile> inputs_of(const Request& request) {
  std::vector<NamedFile> inputs{{"--weights", request.weights},
                                {"--resume", request.resume},
                                {"--data", request.data == kSyntheticData ? "" : request.data},
                                {"--class-names", request.class_names_file},
                                {"--profile", request.profile},
                                {"--schedule", request.custom_schedule ? request.schedule : ""}};
  add_members(request, {"--weights", request.weights}, inputs);
  // Any file of weights beside an index may be one of its shards.
  const std::filesystem::path weights = request.weights;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(
           weights.extension() == ".json" ? std::filesystem::absolute(weights).parent_path()
                                          : weights,
           no_folder)) {
    if (entry.path().extension() == ".safetensors") {
      inputs.push_back({"--weights", entry.path()});
    }
  }
  return inputs;
}

std::vector<NamedFile> outputs_of(const Request& request) {
  std::vector<NamedFile> outputs{{"--save", request.ensemble > 0 ? "" : request.save},
                                 {"--save-outputs", request.save_outputs},
                                 {"--save-profile", request.save_profile},
                                 {"--save-schedule", request.save_schedule},
                                 {"--trace", request.trace},
                                 {"--report", request.report},
                                 {"--csv", request.csv},
                                 {"--log", request.log}};
  add_members(request, {"--save", request.save}, outputs);
  if (!request.checkpoint.empty()) {
    outputs.push_back({"--checkpoint", request.checkpoint});
    outputs.push_back({"--checkpoint", good_path(request.checkpoint)});
  }
  std::erase_if(outputs, [](const NamedFile& file) { return file.path.empty(); });
  return outputs;
}

void require_harmless(const NamedFile& output, const std::vector<NamedFile>& others) {
  for (const NamedFile& other : others) {
    const bool continues =
        output.flag == "--checkpoint" && (other.flag == "--resume" || other.flag == output.flag);
    if (!continues && same_file(output.path, other.path)) {
      refuse("{} would overwrite '{}', which is the file of {}; name another", output.flag,
             output.path, other.flag);
    }
  }
  std::error_code missing;
  if (std::filesystem::is_regular_file(output.path, missing) &&
      std::filesystem::file_size(output.path, missing) > 0 &&
      writer_of(output.path) != output.flag) {
    refuse("{} would overwrite '{}', which is another kind of file; name another, or remove that",
           output.flag, output.path);
  }
}

}  // namespace

std::string member_path(const std::string& path, int member) {
  std::filesystem::path named = path;
  return named.replace_extension(fmt::format(".{}{}", member, named.extension().string()));
}

std::vector<std::unique_ptr<support::HeldFile>> claim_outputs(const Request& request) {
  std::vector<std::unique_ptr<support::HeldFile>> claims;
  if (request.processes.rank() > 0) {
    return claims;
  }
  std::vector<NamedFile> taken = inputs_of(request);
  for (const NamedFile& output : outputs_of(request)) {
    require_harmless(output, taken);
    taken.push_back(output);
    if (output.flag != "--log") {  // That is appended to, and may be a pipe. Opening it checks it.
      require_writable(output.path);
      claims.push_back(support::claim(output.path));
    }
  }
  return claims;
}

}  // namespace millrace::cli
