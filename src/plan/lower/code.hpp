#pragma once

// What each stage runs for one micro-batch: lists of instructions over numbered buffers.

#include <array>
#include <cstdint>
#include <vector>

#include "plan/partition.hpp"

namespace millrace::planning {

constexpr int kNone = -1;

/// `backward` holds both gradients, unless the stage keeps the weight gradients for `weights`.
enum class Phase : std::uint8_t { forward, backward, weights };

enum class Region : std::uint8_t {
  slot,     ///< Belongs to one micro-batch from its forward pass to its last backward pass.
  hold,     ///< Keeps a micro-batch's recomputed values between its two gradient passes.
  scratch,  ///< Shared by all micro-batches, for what lives within one phase.
};

struct Buffer {
  std::int64_t row_bytes = 0;
  std::int64_t fixed_bytes = 0;
  /// A port is a buffer that a copy reads or writes. It shares its place with no other buffer,
  /// because copies run at the same time as the stage's kernels.
  bool port = false;
  Region region = Region::slot;
  std::int64_t offset = 0;

  [[nodiscard]] std::int64_t bytes(std::int64_t rows) const {
    return fixed_bytes + rows * row_bytes;
  }
};

enum class InstructionKind : std::uint8_t {
  forward,
  recompute,
  input_gradient,
  weight_gradient,
  sum,  ///< output = the sum of `terms`, all shaped like the node's value. One term is a copy.
};

/// One pass of one node, or of two that are fused. Operands are buffers, or kNone.
struct Instruction {
  InstructionKind kind = InstructionKind::forward;
  int node = 0;
  nn::LayerPointer layer;  ///< Null for a sum.
  int inner = kNone;       ///< See nn::Node.
  std::vector<int> inputs;
  int output = kNone;
  std::vector<int> saved;
  std::array<int, 2> terms{kNone, kNone};  ///< The output's gradient.
  std::vector<int> input_gradients;
  int key = kNone;
  /// Where runs span replicas, a batch norm's pass is two instructions with the same operands. The
  /// replicas all-gather `table` between them.
  core::Half half = core::Half::both;
  int table = kNone;

  [[nodiscard]] nn::PassKind pass() const {
    return kind == InstructionKind::input_gradient    ? nn::PassKind::input_gradient
           : kind == InstructionKind::weight_gradient ? nn::PassKind::weight_gradient
                                                      : nn::PassKind::forward;
  }
  /// Whether it may run beside the instructions that follow, up to the next of its kind.
  [[nodiscard]] bool branches() const {
    return kind == InstructionKind::weight_gradient &&
           std::holds_alternative<Conv2dOptions>(layer->signature().recipe);
  }
  [[nodiscard]] double share_of_pass() const { return half == core::Half::both ? 1 : 0.5; }
  [[nodiscard]] std::vector<int> reads() const;
  [[nodiscard]] std::vector<int> writes() const;
};

/// A port that the host fills or reads. An upload's node is a field, or kNone for the random key.
struct HostPort {
  int node = kNone;
  int buffer = 0;
};

/// A node's value, or a term of its gradient, on its way between two stages' ports.
struct Transfer {
  int node = 0;
  int from_stage = 0;
  int from_buffer = 0;
  int to_stage = 0;
  int to_buffer = 0;
};

struct StageCode {
  std::vector<Buffer> buffers;
  std::array<std::vector<Instruction>, 3> phases;
  std::vector<HostPort> uploads;    ///< Copied from the host before the forward phase.
  std::vector<HostPort> downloads;  ///< Copied to the host after the forward phase.
  std::vector<Transfer> receives;   ///< Activations, before the forward phase.
  std::vector<Transfer> sends;      ///< Gradients, after the backward phase.
  /// A slot holds the ports, then from `packed_offset` the buffers that share space over time.
  std::int64_t packed_offset = 0;
  std::int64_t slot_bytes = 0;
  std::int64_t hold_bytes = 0;
  std::int64_t scratch_bytes = 0;

  /// The phase that completes the parameters' gradients.
  [[nodiscard]] Phase last_phase() const {
    return instructions(Phase::weights).empty() ? Phase::backward : Phase::weights;
  }
  [[nodiscard]] std::vector<Instruction>& instructions(Phase phase) {
    return phases[static_cast<std::size_t>(phase)];
  }
  [[nodiscard]] const std::vector<Instruction>& instructions(Phase phase) const {
    return phases[static_cast<std::size_t>(phase)];
  }
};

struct CodeOptions {
  Precision precision = Precision::fp32;
  bool training = true;
  bool recompute = false;
  std::vector<bool> split;  ///< By stage: whether it has a `weights` phase. Empty if none has.
  core::Runs runs{};        ///< Those of the largest micro-batch.
};

/// The code of every stage. Its buffers have sizes, and get their offsets from `pack_buffers`.
std::vector<StageCode> generate_code(const nn::Network& network, const StageGraph& graph,
                                     const CodeOptions& options);

/// Places the buffers for micro-batches of up to `rows` rows, letting those share space whose lives
/// do not overlap. With one slot, every buffer lies in that slot. Only recomputation needs holds:
/// without it, gradients can take the space that activations leave.
void pack_buffers(StageCode& code, std::int64_t rows, int slots, bool recompute);

}  // namespace millrace::planning
