#pragma once

// The order in which a replica's work is issued.

#include "plan/program.hpp"

namespace millrace::planning {

/// An action, or something of it that passes between processes and so gets a place of its own.
struct Turn {
  Action action;
  /// If set, the turn is only this message: an activation that the action reads, or a gradient that
  /// it has computed.
  const Transfer* message = nullptr;
  /// If set, the turn is only the collectives of the stage's gradients. See `reduces_late`.
  bool buckets = false;
};

/// By stage and micro-batch, the slot that it takes. A stage hands its slots out in turn.
using Slots = std::vector<std::vector<int>>;
Slots assign_slots(const Program& program, const Schedule& schedule);

bool is_message(const Program& program, const Transfer& transfer);

/// Whether an action sends a gradient to another process. If it is its stage's last, the
/// collectives follow that message, which would otherwise queue behind them while the stage before
/// is idle.
bool reduces_late(const Program& program, const Action& action);

/// A valid serial order of the schedule's actions and messages.
///
/// A device's messages run one after another, and each blocks until both ends are ready. So they
/// are put in the order in which they would become ready if forward, input-gradient and
/// weight-gradient passes all took equally long. Other costs can make a message wait for an earlier
/// one, but cannot make it deadlock.
std::vector<Turn> order_turns(const Program& program, const Schedule& schedule, const Slots& slots);

}  // namespace millrace::planning
