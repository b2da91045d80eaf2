#pragma once

#include "backend/cpu/stream.hpp"

namespace millrace::cpu {

/// Holds every stream until all of them have come this far.
void rendezvous(const std::vector<Stream*>& streams);

/// Each rank's stream handles one share of the elements, for all ranks. Sums are in rank order.
class Collective final : public core::Collective {
 public:
  explicit Collective(std::size_t ranks) : ranks_(ranks) {}

  void run(core::Exchange exchange, std::span<const Part> parts, std::int64_t count) override;

 private:
  std::size_t ranks_;
};

}  // namespace millrace::cpu
