#pragma once

// The passes that complete a Program, in the order in which they run.

#include "plan/program.hpp"

namespace millrace::planning {

/// Generates each stage's code, and gives every tensor its place in a device's arena.
void lay_out(Program& program);

/// Turns the schedules into commands, each with the byte ranges that it touches. Adds no events.
void emit_commands(Program& program);

/// Adds the records and waits that order all conflicting accesses, and no others.
void insert_events(Program& program);

// Helpers that those passes share.

/// Divides each stage's parameters into buckets, shares and slices. Needs the training code.
void divide_parameters(Program& program);
void emit_clip(Program& program);
void emit_update(Program& program);

/// The pieces of a replica's shares of a stage's trainable parameters, as the optimizer walks them.
std::vector<core::ParameterSlice> slice_table(const Program& program, int stage, int replica,
                                              const std::map<std::string, int>& cohorts);

/// The elements that a parameter or statistic takes in a flat buffer, with the gap after it.
constexpr std::int64_t padded_elements(const nn::StateSpec& spec) {
  return core::round_up(spec.stored, core::kParameterAlignment);
}

/// Whether the action starts a micro-batch's backward work, for which it needs a hold.
constexpr bool takes_hold(ActionKind kind) {
  return kind == ActionKind::backward || kind == ActionKind::input_gradient;
}

/// Whether the action is a micro-batch's last on its stage, after which its slot and hold are free.
constexpr bool releases_slot(ActionKind kind) {
  return kind == ActionKind::backward || kind == ActionKind::weight_gradient;
}

}  // namespace millrace::planning
