// Turns schedules into commands.

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <span>
#include <utility>

#include "plan/lower/emitter.hpp"
#include "plan/lower/lowering.hpp"
#include "plan/lower/turns.hpp"

namespace millrace::planning {
namespace {

/// Hands out the numbers of a stage's holds in turn.
class Pool {
 public:
  explicit Pool(int size) : free_(size) { std::iota(free_.begin(), free_.end(), 0); }

  int take() {
    const int number = free_.front();
    free_.pop_front();
    return number;
  }

  void release(int number) { free_.push_back(number); }

 private:
  std::deque<int> free_;
};

/// How often replicas have reached each bucket's end, or each first half of a pass.
using Arrivals = std::map<const void*, int>;

/// Follows one replica through its schedule.
class ReplicaWalk {
 public:
  ReplicaWalk(const Program& program, int replica, bool reduces)
      : program_(program),
        replica_(replica),
        slots_(assign_slots(program, program.schedules[replica])),
        order_(order_turns(program, program.schedules[replica], slots_)),
        reduces_(reduces),
        held_(program.stages.size(), std::vector<int>(program.rows[replica].size())),
        unfinished_(program.stages.size(), program.rows[replica].size()) {
    for (const StageLayout& stage : program.stages) {
      holds_.emplace_back(stage.holds);
    }
  }

  [[nodiscard]] bool done() const { return next_ == order_.size() && pieces_.empty(); }

  /// Emits the next action, or as much of it as comes before a collective, and then that collective
  /// if the other replicas have got as far. Were it issued behind later commands, it would wait for
  /// them whenever the two streams share a hardware queue.
  void advance(Emitter& emitter, Arrivals& arrivals) {
    if (pieces_.empty()) {
      start(emitter, order_[next_++]);
    }
    for (bool meets = false; !meets && !pieces_.empty(); pieces_.pop_front()) {
      const Piece& piece = pieces_.front();
      emit(emitter, piece);
      const void* place =
          piece.bucket != nullptr ? static_cast<const void*>(piece.bucket) : piece.first_half;
      meets = place != nullptr;
      if (meets && ++arrivals[place] % program_.options.replicas == 0) {
        piece.bucket != nullptr ? emitter.exchange(visit_.stage, Payload::bucket, *piece.bucket)
                                : emitter.exchange(visit_, piece.phase, *piece.first_half);
      }
    }
  }

 private:
  /// Some instructions of a phase, and the collective that follows them, if any.
  struct Piece {
    Phase phase = Phase::forward;
    int first_instruction = 0;
    int end_instruction = 0;
    const Bucket* bucket = nullptr;
    const Instruction* first_half = nullptr;
    bool opens = false;   ///< The phase's copies in come before it,
    bool closes = false;  ///< and its copies out after it.
  };

  void start(Emitter& emitter, const Turn& turn) {
    const Action& action = turn.action;
    if (turn.message == nullptr && !turn.buckets) {
      assign_hold(action);
    }
    visit_ = {replica_,
              action.stage,
              action.micro_batch,
              program_.rows[replica_][action.micro_batch],
              {slots_[action.stage][action.micro_batch], held_[action.stage][action.micro_batch]}};
    if (turn.message != nullptr) {
      transfer(emitter, *turn.message);
      return;
    }
    if (action.kind == ActionKind::forward) {
      divide(Phase::forward, {});
      return;
    }
    std::span<const Bucket> buckets;
    if (reduces_ && unfinished_[action.stage] == 0 &&
        turn.buckets == reduces_late(program_, action)) {
      buckets = program_.stages[action.stage].buckets;
    }
    const bool has_weights_phase = program_.training[action.stage].last_phase() == Phase::weights;
    if (turn.buckets || (action.kind == ActionKind::weight_gradient && !has_weights_phase)) {
      for (const Bucket& bucket : buckets) {  // An earlier turn has completed them.
        pieces_.push_back({.phase = Phase::weights, .bucket = &bucket});
      }
      return;
    }
    if (action.kind != ActionKind::weight_gradient) {
      divide(Phase::backward, has_weights_phase ? std::span<const Bucket>() : buckets);
    }
    if (action.kind != ActionKind::input_gradient && has_weights_phase) {
      divide(Phase::weights, buckets);
    }
  }

  /// Cuts a phase after each first half, and where each bucket ends.
  void divide(Phase phase, std::span<const Bucket> buckets) {
    const std::vector<Instruction>& code = program_.training[visit_.stage].instructions(phase);
    const std::size_t opening = pieces_.size();
    int first = 0;
    const auto cut = [&](int end) -> Piece& {
      return pieces_.emplace_back(Piece{phase, std::exchange(first, end), end});
    };
    for (int end = 0; end <= std::ssize(code); ++end) {
      if (end > 0 && code[end - 1].half == core::Half::first) {
        cut(end).first_half = &code[end - 1];
      }
      for (; !buckets.empty() && buckets[0].end_instruction == end; buckets = buckets.subspan(1)) {
        cut(end).bucket = buckets.data();
      }
    }
    if (first < std::ssize(code) || pieces_.size() == opening) {
      cut(static_cast<int>(code.size()));
    }
    pieces_[opening].opens = true;
    pieces_.back().closes = true;
  }

  /// Takes and releases the action's hold.
  void assign_hold(const Action& action) {
    int& hold = held_[action.stage][action.micro_batch];
    // Empty holds are not handed out, because each would get graphs of its own.
    const bool has_holds = program_.training[action.stage].hold_bytes > 0;
    if (has_holds && takes_hold(action.kind)) {
      hold = holds_[action.stage].take();
    }
    if (releases_slot(action.kind)) {
      if (has_holds) {
        holds_[action.stage].release(hold);
      }
      --unfinished_[action.stage];
    }
  }

  void transfer(Emitter& emitter, const Transfer& transfer) const {
    const int earlier = std::min(transfer.from_stage, transfer.to_stage);
    emitter.transfer(visit_, transfer, {slots_[earlier][visit_.micro_batch]});
  }

  // Within a process, an activation is copied just before its consumer is issued, and a gradient
  // just after its producer. At those points the micro-batch holds its slots on both stages.
  void emit(Emitter& emitter, const Piece& piece) const {
    const StageCode& code = program_.training[visit_.stage];
    const auto copy = [&](const std::vector<Transfer>& transfers) {
      for (const Transfer& each : transfers) {
        if (!is_message(program_, each)) {
          transfer(emitter, each);
        }
      }
    };
    if (piece.opens && piece.phase == Phase::forward) {
      emitter.uploads(visit_);
      copy(code.receives);
    }
    emitter.compute(visit_, piece.phase, piece.first_instruction, piece.end_instruction);
    if (piece.closes && piece.phase == Phase::forward) {
      emitter.downloads(visit_);
    } else if (piece.closes && piece.phase == Phase::backward) {
      copy(code.sends);
    }
  }

  const Program& program_;
  int replica_;
  Slots slots_;
  std::vector<Turn> order_;
  std::size_t next_ = 0;
  bool reduces_;
  Visit visit_;                         ///< Of the current action,
  std::deque<Piece> pieces_;            ///< and what is left of it.
  std::vector<Pool> holds_;             ///< By stage, as are the members below.
  std::vector<std::vector<int>> held_;  ///< Each micro-batch's hold.
  std::vector<std::size_t> unfinished_;
};

/// Replicas whose runs span them all have the same schedule, so by taking turns they reach each
/// first half in the same round, and none goes on before its collective has been emitted.
void emit_training(Program& program, SegmentKind kind) {
  Emitter emitter(program, kind);
  const int replicas = program.options.replicas;
  std::vector<ReplicaWalk> walks;
  walks.reserve(replicas);
  for (int replica = 0; replica < replicas; ++replica) {
    walks.emplace_back(program, replica, kind == SegmentKind::forward_backward && replicas > 1);
  }
  Arrivals arrivals;
  while (!std::ranges::all_of(walks, &ReplicaWalk::done)) {
    for (ReplicaWalk& walk : walks) {
      if (!walk.done()) {
        walk.advance(emitter, arrivals);
      }
    }
  }
  for (int stage = program.graph.stages() - 1; stage >= 0; --stage) {
    const StageLayout& layout = program.stages[stage];
    if (program.adds_statistics() && layout.tracked_elements > 0) {
      emitter.collective(stage, Payload::running_statistics, kNone, layout.statistics,
                         layout.tracked_elements * kFloat);
    }
  }
}

void emit_evaluation(Program& program) {
  Emitter emitter(program, SegmentKind::evaluate);
  const std::int64_t rows = program.largest_rows();
  for (int stage = 0; stage < program.graph.stages(); ++stage) {
    for (int replica = 0; replica < program.options.replicas; ++replica) {
      const Visit visit{.replica = replica, .stage = stage, .rows = {replica * rows, rows}};
      emitter.uploads(visit);
      for (const Transfer& transfer : program.evaluation[stage].receives) {
        emitter.transfer(visit, transfer, {});
      }
      emitter.compute(visit, Phase::forward);
      emitter.downloads(visit);
    }
  }
}

}  // namespace

void emit_commands(Program& program) {
  emit_evaluation(program);
  if (program.options.inference_only) {
    return;
  }
  if (program.options.replicas > 1) {
    emit_training(program, SegmentKind::accumulate);
    Emitter reduce(program, SegmentKind::reduce);
    for (int stage = program.graph.stages() - 1; stage >= 0; --stage) {
      for (const Bucket& bucket : program.stages[stage].buckets) {
        reduce.exchange(stage, Payload::bucket, bucket);
      }
    }
  }
  emit_training(program, SegmentKind::forward_backward);
  emit_clip(program);
  emit_update(program);
}

}  // namespace millrace::planning
