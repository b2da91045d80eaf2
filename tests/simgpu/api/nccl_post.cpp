#include "simgpu/api/nccl_post.hpp"

#include <chrono>
#include <fstream>
#include <thread>

#include "simgpu/machine/machine.hpp"

namespace simgpu {

Post::Post(const std::string& id, int ranks, std::vector<int> local_ranks)
    : prefix_(std::filesystem::temp_directory_path() / ("simgpu-nccl-" + id)),
      ranks_(ranks),
      local_ranks_(std::move(local_ranks)) {}

std::string Post::path(const std::string& topic, int from, int to) const {
  return text(prefix_, "-", topic, "-", from, "-", to);
}

void Post::send(const std::string& topic, const std::vector<std::string>& letters) const {
  for (std::size_t slot = 0; slot < letters.size(); ++slot) {
    // A link appears whole or not at all.
    const std::string draft = path(topic, local_ranks_[slot], ranks_);
    std::ofstream(draft, std::ios::binary) << letters[slot];
    for (int to = 0; to < ranks_; ++to) {
      std::filesystem::create_hard_link(draft, path(topic, local_ranks_[slot], to));
    }
    std::filesystem::remove(draft);
  }
}

bool Post::arrived(const std::string& topic) const {
  for (int from = 0; from < ranks_; ++from) {
    if (!std::filesystem::exists(path(topic, from, local_ranks_.back()))) {
      return false;
    }
  }
  return true;
}

std::vector<std::string> Post::receive(const std::string& topic) const {
  while (!arrived(topic)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::vector<std::string> letters;
  for (int from = 0; from < ranks_; ++from) {
    letters.push_back(receive_one(topic, from, local_ranks_.back()));
    for (const int to : local_ranks_) {
      std::filesystem::remove(path(topic, from, to));
    }
  }
  return letters;
}

void Post::send_one(const std::string& topic, int from, int to, const std::string& letter) const {
  const std::string draft = path(topic, from, to) + "-draft";
  std::ofstream(draft, std::ios::binary) << letter;
  std::filesystem::rename(draft, path(topic, from, to));
}

bool Post::has_one(const std::string& topic, int from, int to) const {
  return std::filesystem::exists(path(topic, from, to));
}

std::string Post::receive_one(const std::string& topic, int from, int to) const {
  const std::string name = path(topic, from, to);
  std::string letter(std::filesystem::file_size(name), '\0');
  std::ifstream(name, std::ios::binary).read(letter.data(), std::ssize(letter));
  std::filesystem::remove(name);
  return letter;
}

}  // namespace simgpu
