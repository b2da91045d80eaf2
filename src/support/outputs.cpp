#include "support/outputs.hpp"

#include <filesystem>

#include "support/text.hpp"

namespace millrace::support {
namespace {

/// More than an ensemble may have, which is refused when it is made.
constexpr int kMostMemberFiles = 1024;

/// The flag that writes files like this one. "--log" stands for any other text, to which a log can
/// be appended without harm, and "" for the rest.
std::string writer_of(const std::string& path) {
  const std::string head = InputFile(path).head(1 << 20);
  const auto has = [&](const char* mark) { return head.find(mark) != std::string::npos; };
  if (head.substr(0, 8).find('\0') != std::string::npos) {  // Safetensors start with a size.
    if (has("\"millrace.checkpoint.")) {
      return "--checkpoint";
    }
    return has(".weight\":{") ? "--save" : (has("\"logits\":{") ? "--save-outputs" : "");
  }
  for (const auto& [flag, start] : {std::pair{"--trace", "{\"displayTimeUnit\""},
                                    {"--report", "<!DOCTYPE html>"},
                                    {"--csv", "kind,schedule,"},
                                    {"--csv", "file,class,probability"}}) {
    if (head.starts_with(start)) {
      return flag;
    }
  }
  if (head.starts_with("\x08\x08\x12\x08millrace")) {  // An ONNX file's version and producer.
    return "--output";
  }
  if (head.starts_with('{') && has("\"launch_seconds\"")) {
    return "--save-profile";
  }
  if (has("F0") && head.find_first_not_of("0123456789FBIW,\r\n") == std::string::npos) {
    return "--save-schedule";
  }
  return head.find('\0') == std::string::npos ? "--log" : "";
}

/// A log is appended to, and may be a pipe. Opening it checks it.
bool is_replaced(const NamedFile& output) {
  return !output.path.empty() && output.flag != "--log";
}

}  // namespace

std::string member_path(const std::string& path, int member) {
  std::filesystem::path named = path;
  return named.replace_extension(fmt::format(".{}{}", member, named.extension().string()));
}

std::vector<NamedFile> member_files(const NamedFile& file, int members) {
  std::vector<NamedFile> files;
  for (int member = 0; !file.path.empty() && member < std::min(members, kMostMemberFiles);
       ++member) {
    files.push_back({file.flag, member_path(file.path, member)});
  }
  return members > 0 ? files : std::vector{file};
}

std::string good_path(const std::string& checkpoint) {
  return checkpoint.empty() ? "" : checkpoint + ".good";
}

std::vector<NamedFile> training_outputs(const std::string& save, const std::string& save_best,
                                        int members, const std::string& checkpoint,
                                        const std::string& log) {
  std::vector<NamedFile> outputs = member_files({"--save", save}, members);
  for (const NamedFile& file : member_files({"--save-best", save_best}, members)) {
    outputs.push_back(file);
  }
  outputs.insert(
      outputs.end(),
      {{"--log", log}, {"--checkpoint", checkpoint}, {"--checkpoint", good_path(checkpoint)}});
  return outputs;
}

void require_harmless(const std::vector<NamedFile>& outputs, std::vector<NamedFile> inputs) {
  for (const NamedFile& output : outputs) {
    for (const NamedFile& other : inputs) {
      const bool continues =
          output.flag == "--checkpoint" && (other.flag == "--resume" || other.flag == output.flag);
      if (!continues && same_file(output.path, other.path)) {
        fail("{} would overwrite '{}', which is the file of {}; name another", output.flag,
             output.path, other.flag);
      }
    }
    std::error_code missing;
    if (std::filesystem::is_regular_file(output.path, missing) &&
        std::filesystem::file_size(output.path, missing) > 0 &&
        writer_of(output.path) != (output.flag == "--save-best" ? "--save" : output.flag)) {
      fail("{} would overwrite '{}', which is another kind of file; name another, or remove that",
           output.flag, output.path);
    }
    if (is_replaced(output)) {
      const Replacement probe(output.path);
    }
    inputs.push_back(output);
  }
}

std::vector<std::unique_ptr<HeldFile>> claim_all(const std::vector<NamedFile>& outputs) {
  std::vector<std::unique_ptr<HeldFile>> claims;
  for (const NamedFile& output : outputs) {
    if (is_replaced(output)) {
      claims.push_back(claim(output.path));
    }
  }
  return claims;
}

}  // namespace millrace::support
