#pragma once

#include <memory>
#include <vector>

#include "core/peers.hpp"
#include "runtime/local_part.hpp"

namespace millrace::runtime {

/// The communicators of a program. Each position in a replica has one, which joins the devices at
/// that position in all replicas. If a replica spans processes, one more joins all the job's
/// devices and carries the messages.
class Groups {
 public:
  /// Joint. The arguments outlive it.
  Groups(const planning::Program& program, const LocalPart& local, const Devices& devices,
         const Processes& processes);

  /// Of one of this process's devices, with the devices at its position.
  [[nodiscard]] core::Collective& among_replicas(int device) const {
    return *by_position_[(device - local_.first_device) % program_.part_width()];
  }
  /// Its ranks are the devices' seats.
  [[nodiscard]] core::Collective& whole_job() const { return *whole_job_; }
  /// Takes the place of that many collectives or messages in which this process has no part.
  void skip(std::int64_t count) const;

 private:
  const planning::Program& program_;
  const LocalPart& local_;
  core::Peers* job_;
  std::unique_ptr<core::Peers> same_stages_;  ///< The processes that hold this one's stages.
  std::unique_ptr<core::Collective> whole_job_;
  std::vector<std::unique_ptr<core::Collective>> by_position_;
};

}  // namespace millrace::runtime
