#pragma once

// The one rule for every file that a run writes.

#include <memory>
#include <string>
#include <vector>

#include "support/file.hpp"

namespace millrace::support {

/// A file and the flag that names it. The flag also says what kind of file an output is. An empty
/// path stands for no file.
struct NamedFile {
  std::string flag;
  std::string path;
};

/// "cnn.2.safetensors" for member 2 of "cnn.safetensors".
std::string member_path(const std::string& path, int member);
/// The file itself, or with `members` above 0 that of each member.
std::vector<NamedFile> member_files(const NamedFile& file, int members);
/// Where the latest checkpoint that is known to be sound is kept.
std::string good_path(const std::string& checkpoint);
std::vector<NamedFile> training_outputs(const std::string& save, const std::string& save_best,
                                        int members, const std::string& checkpoint,
                                        const std::string& log);

/// Refuses, before the work, an output that cannot be written, or that would replace an input,
/// another output or a file of another kind.
void require_harmless(const std::vector<NamedFile>& outputs, std::vector<NamedFile> inputs);
/// While the result lives, other runs are refused these outputs.
[[nodiscard]] std::vector<std::unique_ptr<HeldFile>> claim_all(
    const std::vector<NamedFile>& outputs);

}  // namespace millrace::support
