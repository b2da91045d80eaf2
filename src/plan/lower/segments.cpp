// Turns schedules into commands.

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <optional>

#include "plan/lower/emitter.hpp"
#include "plan/lower/lowering.hpp"

namespace millrace::planning {
namespace {

/// Hands out the numbers of a stage's slots, or of its holds, in turn.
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

/// Follows one replica through its schedule.
class ReplicaWalk {
 public:
  ReplicaWalk(const Program& program, int replica)
      : program_(program),
        replica_(replica),
        order_(issue_order(program.schedules[replica])),
        slot_pairs_(program.stages.size(), std::vector<SlotPair>(program.rows[replica].size())),
        unfinished_(program.stages.size(), program.rows[replica].size()) {
    for (const StageLayout& stage : program.stages) {
      slots_.emplace_back(stage.slots);
      holds_.emplace_back(stage.holds);
    }
  }

  /// A bucket of a stage's gradients.
  struct Completed {
    int stage = 0;
    std::size_t bucket = 0;
  };

  [[nodiscard]] bool done() const { return next_ == order_.size(); }

  /// Emits the next action. A stage's last action is split where its buckets end, and each call
  /// emits one piece and returns the bucket that it completes.
  std::optional<Completed> advance(Emitter& emitter,
                                   const std::vector<std::vector<Bucket>>& buckets) {
    const Action& action = order_[next_];
    if (piece_ == 0) {
      assign_slots(action);
    }
    const Visit visit{replica_, action.stage, action.micro_batch,
                      program_.rows[replica_][action.micro_batch],
                      slot_pairs_[action.stage][action.micro_batch]};
    const std::vector<Bucket>& own = buckets[action.stage];
    if (action.kind == ActionKind::forward || unfinished_[action.stage] > 0 || own.empty()) {
      action.kind == ActionKind::forward ? forward(emitter, visit)
                                         : backward(emitter, visit, action.kind, {});
      ++next_;
      return std::nullopt;
    }
    const Completed completed{action.stage, piece_};
    backward(emitter, visit, action.kind,
             {piece_ == 0 ? 0 : own[piece_ - 1].end_instruction, own[piece_].end_instruction,
              piece_ == 0, piece_ + 1 == own.size()});
    piece_ = (piece_ + 1) % own.size();
    next_ += piece_ == 0 ? 1 : 0;
    return completed;
  }

 private:
  /// Some instructions of the phase that completes a stage's gradients. By default, all of them.
  struct Piece {
    int first_instruction = 0;
    int end_instruction = kNone;
    bool first = true;
    bool last = true;
  };

  /// Takes and releases the action's slot and hold.
  void assign_slots(const Action& action) {
    SlotPair& slot_pair = slot_pairs_[action.stage][action.micro_batch];
    // Empty holds are not handed out, because each would get graphs of its own.
    const bool has_holds = program_.training[action.stage].hold_bytes > 0;
    if (action.kind == ActionKind::forward) {
      slot_pair.slot = slots_[action.stage].take();
    } else if (has_holds && takes_hold(action.kind)) {
      slot_pair.hold = holds_[action.stage].take();
    }
    if (releases_slot(action.kind)) {
      slots_[action.stage].release(slot_pair.slot);
      if (has_holds) {
        holds_[action.stage].release(slot_pair.hold);
      }
      --unfinished_[action.stage];
    }
  }

  // An activation is copied just before its consumer is issued, and a gradient just after its
  // producer. At those points the micro-batch holds its slots on both stages.
  void forward(Emitter& emitter, const Visit& visit) const {
    emitter.uploads(visit);
    for (const Transfer& transfer : program_.training[visit.stage].receives) {
      emitter.transfer(visit, transfer, slot_pairs_[transfer.from_stage][visit.micro_batch]);
    }
    emitter.compute(visit, Phase::forward);
    emitter.downloads(visit);
  }

  // A stage without weight-gradient instructions completes its gradients in the backward phase,
  // even when that ran as an earlier action. The pieces of its last action are then empty.
  void backward(Emitter& emitter, const Visit& visit, ActionKind kind, const Piece& piece) const {
    const StageCode& code = program_.training[visit.stage];
    const bool splits_backward = code.last_phase() == Phase::backward;
    if (kind != ActionKind::weight_gradient) {
      if (splits_backward) {
        emitter.compute(visit, Phase::backward, piece.first_instruction, piece.end_instruction);
      } else if (piece.first) {
        emitter.compute(visit, Phase::backward);
      }
      for (std::size_t i = 0; (splits_backward ? piece.last : piece.first) && i < code.sends.size();
           ++i) {
        const Transfer& transfer = code.sends[i];
        emitter.transfer(visit, transfer, slot_pairs_[transfer.to_stage][visit.micro_batch]);
      }
    }
    if (kind != ActionKind::input_gradient && !splits_backward) {
      emitter.compute(visit, Phase::weights, piece.first_instruction, piece.end_instruction);
    }
  }

  const Program& program_;
  int replica_;
  std::vector<Action> order_;
  std::size_t next_ = 0;
  std::size_t piece_ = 0;    ///< How many pieces of the next action have been emitted.
  std::vector<Pool> slots_;  ///< By stage, as are the members below.
  std::vector<Pool> holds_;
  std::vector<std::vector<SlotPair>> slot_pairs_;
  std::vector<std::size_t> unfinished_;
};

void emit_training(Program& program, SegmentKind kind,
                   const std::vector<std::vector<Bucket>>& buckets) {
  Emitter emitter(program, kind);
  std::vector<ReplicaWalk> walks;
  walks.reserve(program.options.replicas);
  for (int replica = 0; replica < program.options.replicas; ++replica) {
    walks.emplace_back(program, replica);
  }
  // A bucket is exchanged as soon as all replicas have completed it. Were it issued behind later
  // pieces, it would wait for them whenever the two streams share a hardware queue.
  std::map<std::pair<int, std::size_t>, int> replicas_done;
  const auto done = [](const ReplicaWalk& walk) { return walk.done(); };
  while (!std::all_of(walks.begin(), walks.end(), done)) {
    for (ReplicaWalk& walk : walks) {
      const auto completed = walk.done() ? std::nullopt : walk.advance(emitter, buckets);
      if (completed &&
          ++replicas_done[{completed->stage, completed->bucket}] == program.options.replicas) {
        emitter.exchange(completed->stage, Payload::bucket,
                         buckets[completed->stage][completed->bucket]);
      }
    }
  }
}

void emit_evaluation(Program& program) {
  Emitter emitter(program, SegmentKind::evaluate);
  for (int stage = 0; stage < program.graph.stages(); ++stage) {
    const Visit visit{.stage = stage, .rows = {0, program.largest_rows()}};
    emitter.uploads(visit);
    for (const Transfer& transfer : program.evaluation[stage].receives) {
      emitter.transfer(visit, transfer, {});
    }
    emitter.compute(visit, Phase::forward);
    emitter.downloads(visit);
  }
}

}  // namespace

void emit_commands(Program& program) {
  emit_evaluation(program);
  if (program.options.inference_only) {
    return;
  }
  std::vector<std::vector<Bucket>> buckets(program.stages.size());
  if (program.options.replicas > 1) {
    emit_training(program, SegmentKind::accumulate, buckets);
    Emitter reduce(program, SegmentKind::reduce);
    for (int stage = program.graph.stages() - 1; stage >= 0; --stage) {
      buckets[stage] = program.stages[stage].buckets;
      for (const Bucket& bucket : buckets[stage]) {
        reduce.exchange(stage, Payload::bucket, bucket);
      }
    }
  }
  emit_training(program, SegmentKind::forward_backward, buckets);
  emit_clip(program);
  emit_update(program);
}

}  // namespace millrace::planning
