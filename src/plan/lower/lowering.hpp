#pragma once

// The passes that complete a Program, in the order in which they run.

#include "plan/program.hpp"

namespace millrace::planning {

/// From the network, stage graph, rows and schedules: the stages' code and every layout.
void lay_out(Program& program);

/// The segments' commands with the ranges that they touch, but no events yet.
void emit_commands(Program& program);

/// Adds the records and waits that order all conflicting accesses, and no others.
void insert_events(Program& program);

// Their parts.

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

constexpr bool takes_hold(ActionKind kind) {
  return kind == ActionKind::backward || kind == ActionKind::input_gradient;
}

/// And its hold.
constexpr bool releases_slot(ActionKind kind) {
  return kind == ActionKind::backward || kind == ActionKind::weight_gradient;
}

}  // namespace millrace::planning
