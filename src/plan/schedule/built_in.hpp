#pragma once

#include <string>
#include <vector>

#include <millrace/schedule.hpp>

namespace millrace::planning {

/// The stages on each device under a built-in schedule; 0 asks for the schedule's own number.
/// Throws InvalidArgument for an unknown name, or for a number that the schedule cannot take.
int chunks_of(const std::string& name, int chunks = 0);

/// The schedules that the planner tries when the choice is left to it, in order of preference.
/// Unless `chunks` is 0, only those that can run with that number. There is always at least one.
std::vector<std::string> auto_schedules(int chunks);

/// A built-in schedule. Every pass of every stage takes the micro-batches in ascending order, which
/// makes the trained weights the same bits under all of them. Throws as chunks_of does.
Schedule make_schedule(const std::string& name, int devices, int micro_batches, int chunks = 0);

/// All actions in one order that respects both the devices' lists and the flow of data, and that
/// follows the time at which they would start if all took equally long. The schedule holds each
/// action once. Throws InvalidArgument, showing the cycle, if it deadlocks.
std::vector<Action> issue_order(const Schedule& schedule);

}  // namespace millrace::planning
