#pragma once

#include <map>
#include <string>
#include <string_view>

#include <millrace/trainer.hpp>

#include "plan/program.hpp"

namespace millrace::training {

/// What an evaluation leaves of its rows, before anything is added up. Because the sums are taken
/// afterwards, they do not depend on which replica or process ran which rows.
struct Harvest {
  /// By node, in the order of the rows: an output's values, a loss's RowScores, a target's labels.
  std::map<int, std::string> bytes;

  [[nodiscard]] std::string encode() const;
  /// Adds the later rows that another process has encoded.
  void append(std::string_view encoded);

  [[nodiscard]] Evaluation evaluation(const planning::Program& program, std::int64_t rows,
                                      bool with_targets) const;
};

}  // namespace millrace::training
