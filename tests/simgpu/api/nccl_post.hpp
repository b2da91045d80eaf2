#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace simgpu {

/// Carries bytes between the ranks of one communicator that live in different processes, as files
/// in the temporary folder. A letter is deleted when it is read.
class Post {
 public:
  Post(const std::string& id, int ranks, std::vector<int> local_ranks);

  /// One letter from each local rank, to all ranks.
  void send(const std::string& topic, const std::vector<std::string>& letters) const;
  [[nodiscard]] bool arrived(const std::string& topic) const;
  /// Every rank's letter. Like NCCL, it waits for ever for one that never comes.
  [[nodiscard]] std::vector<std::string> receive(const std::string& topic) const;

  // The same for a letter between two ranks.
  void send_one(const std::string& topic, int from, int to, const std::string& letter) const;
  [[nodiscard]] bool has_one(const std::string& topic, int from, int to) const;
  [[nodiscard]] std::string receive_one(const std::string& topic, int from, int to) const;

 private:
  [[nodiscard]] std::string path(const std::string& topic, int from, int to) const;

  std::string prefix_;
  int ranks_;
  std::vector<int> local_ranks_;
};

}  // namespace simgpu
