// Each rule changes one thing that a pass must not depend on, and runs the pass again.

#include <algorithm>
#include <cmath>

#include "check/layer/subject.hpp"
#include "support/text.hpp"

namespace millrace::training {
namespace {

/// A small positive number in every floating-point type.
constexpr std::byte kOtherFill{0x3C};
constexpr PassCall kEvaluate{.mode = Mode::evaluate};

/// One pass with its operands and its first results, against which further runs are compared.
class Trial {
 public:
  Trial(Subject& subject, const PassCall& call, const Frame& frame)
      : subject_(subject),
        call_(call),
        before_(subject.staged(call, frame)),
        after_(subject.run(call, before_)) {}

  [[nodiscard]] const Frame& after() const { return after_; }

  void check_all() {
    if (const Cell* cell = differing(subject_.run(call_, before_))) {
      reject(
          "gives other bits in {} when it runs again; sum in a fixed order, without atomics, "
          "launch on pass.stream, draw from pass.random(), and keep no state in the object",
          cell->name);
    }
    check_surroundings();
    for (std::size_t i = 0; i < before_.cells.size(); ++i) {
      const Use use = subject_.use(call_, before_.cells[i]);
      if (use == Use::overwritten) {
        check_overwritten(i);
      } else if (use == Use::scratch) {
        check_workspace(i);
      } else if (use == Use::undeclared) {
        check_undeclared(i);
      }
    }
    check_values();
    for (std::size_t i = 0; i < before_.cells.size(); ++i) {
      const Cell& cell = before_.cells[i];
      if (cell.present && cell.part == Part::parameter_gradient) {
        check_accumulation(i);
      } else if (cell.present && cell.part == Part::input_gradient) {
        check_unneeded(i);
      }
    }
    check_graph();
  }

  /// The first result that has other bits in `frame`.
  [[nodiscard]] const Cell* differing(const Frame& frame, const PassCall& call) const {
    for (std::size_t i = 0; i < after_.cells.size(); ++i) {
      const Cell& cell = after_.cells[i];
      if (is_result(call, cell) &&
          !std::ranges::equal(cell.value.bytes(), frame.cells[i].value.bytes())) {
        return &cell;
      }
    }
    return nullptr;
  }

  /// In a pipeline other micro-batches run between one micro-batch's passes.
  void check_interleaving(const Frame& other) {
    const Frame later = subject_.trained(other);
    if (const Cell* cell = differing(subject_.run(call_, before_))) {
      reject(
          "gives other bits in {} after another micro-batch's passes; keep no state in the "
          "object, and hand values on in saved tensors",
          cell->name);
    }
    Frame advanced = before_;
    for (std::size_t i = 0; i < advanced.cells.size(); ++i) {
      if (advanced.cells[i].part == Part::statistic) {
        advanced.cells[i].value = later.cells[i].value;
      }
    }
    // The statistics that a forward pass updates are no results of its recomputation.
    const PassCall again{call_.kind, Mode::recompute};
    if (const Cell* cell = differing(subject_.run(call_, advanced), again)) {
      reject(
          "makes {} depend on running statistics, which other micro-batches change before it "
          "is recomputed or differentiated; read those only in Mode::evaluate",
          cell->name);
    }
  }

 private:
  template <typename... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) const {
    subject_.reject(call_, fmt::format(format, std::forward<Args>(args)...));
  }

  [[nodiscard]] bool is_result(const PassCall& call, const Cell& cell) const {
    const Use use = subject_.use(call, cell);
    return use == Use::overwritten || use == Use::updated;
  }

  [[nodiscard]] const Cell* differing(const Frame& frame) const { return differing(frame, call_); }

  Frame run_filled(std::size_t index, std::byte fill) {
    Frame frame = before_;
    std::ranges::fill(frame.cells[index].value.bytes(), fill);
    return subject_.run(call_, frame);
  }

  Frame run_without(std::size_t index) {
    Frame frame = before_;
    frame.cells[index].present = false;
    return subject_.run(call_, frame);
  }

  void check_surroundings() {
    PassCall call = call_;
    call.nan_guards = true;
    if (const Cell* cell = differing(subject_.run(call, before_))) {
      reject("reads outside its operands to compute {}; keep each index below the operand's count",
             cell->name);
    }
  }

  void check_overwritten(std::size_t index) {
    const Cell& cell = after_.cells[index];
    const Frame other = run_filled(index, kOtherFill);
    const std::size_t size = size_of(cell.value.dtype());
    std::optional<std::size_t> unwritten;
    for (std::size_t element = 0; element * size < cell.value.bytes().size(); ++element) {
      const auto own = cell.value.bytes().subspan(element * size, size);
      const auto second = other.cells[index].value.bytes().subspan(element * size, size);
      if (std::ranges::equal(own, second)) {
        continue;
      }
      if (std::ranges::count(second, kOtherFill) < std::ssize(second)) {
        reject(
            "reads {} before it writes it; that holds rubbish at first, so assign to it rather "
            "than add to it",
            cell.name);
      }
      unwritten = unwritten.value_or(element);
    }
    const auto rewritten = other.cells[index].value.bytes();
    if (unwritten && cell.part != Part::saved &&
        std::ranges::count(rewritten, kOtherFill) == std::ssize(rewritten)) {
      reject(
          "writes nothing to {}; write all of it, and on a GPU launch on pass.stream and throw "
          "if a launch fails",
          cell.name);
    }
    // A saved tensor may have room to spare.
    if (unwritten && cell.part == Part::scores) {
      reject("leaves scores[{}] unwritten; write the loss and `correct` of every row",
             *unwritten / 2);
    } else if (unwritten && cell.part != Part::saved) {
      reject("leaves element {} of {} unwritten; write all {} of them, zeros too", *unwritten,
             cell.name, element_count(cell.value.shape()));
    }
  }

  void check_workspace(std::size_t index) {
    if (const Cell* cell = differing(run_filled(index, std::byte{0}))) {
      reject(
          "reads the workspace before it writes it, to compute {}; nothing lasts there between "
          "passes, so clear it first or use a saved tensor",
          cell->name);
    }
  }

  /// Zeros come first, because a pass that takes the operand unchecked would crash without it.
  void check_undeclared(std::size_t index) {
    if (differing(run_filled(index, std::byte{0})) != nullptr ||
        differing(run_without(index)) != nullptr) {
      reject("reads {} without declaring it; add it to {}", before_.cells[index].name,
             call_.kind == nn::PassKind::input_gradient ? "input_gradient_reads"
                                                        : "weight_gradient_reads");
    }
  }

  void check_values() const {
    for (const Cell& cell : after_.cells) {
      if (!is_result(call_, cell) || cell.part == Part::saved) {
        continue;
      }
      if (!std::ranges::all_of(numbers_of(cell), [](float x) { return std::isfinite(x); })) {
        reject(
            "puts NaN or infinity into {}; read only what was written, and if the inputs have "
            "a range, give some in CheckOptions::inputs",
            cell.name);
      }
      if (cell.part == Part::scores) {
        check_correct_counts(cell.value.values<std::int32_t>());
      }
    }
  }

  void check_correct_counts(std::span<const std::int32_t> words) const {
    const Tensor& target = after_.find(Part::input, 1)->value;
    const std::int64_t labels =
        target.dtype() == DType::int64 ? element_count(target.shape()) / after_.rows : 0;
    for (std::size_t word = 1; word < words.size(); word += 2) {
      if (words[word] < 0 || words[word] > labels) {
        reject("counts {} correct labels in a row that has {}; count that row's alone", words[word],
               labels);
      }
    }
  }

  /// A pass adds to its parameters' gradients, so running it on its own result must double them.
  void check_accumulation(std::size_t index) {
    Frame frame = before_;
    frame.cells[index].value = after_.cells[index].value;
    std::vector<float> expected = numbers_of(after_.cells[index]);
    for (float& value : expected) {
      value *= 2;
    }
    if (!nearly_equal(numbers_of(subject_.run(call_, frame).cells[index]), expected,
                      subject_.tolerance())) {
      reject("overwrites {}, which holds the sum over earlier micro-batches; add to it",
             frame.cells[index].name);
    }
  }

  void check_unneeded(std::size_t index) {
    const auto other_result = [&](const Cell& cell) {
      return is_result(call_, cell) && &cell != &after_.cells[index];
    };
    if (std::ranges::none_of(after_.cells, other_result)) {
      return;  // The pass would not be called.
    }
    const Frame frame = run_without(index);
    for (std::size_t i = 0; i < frame.cells.size(); ++i) {
      if (other_result(after_.cells[i]) &&
          !nearly_equal(numbers_of(frame.cells[i]), numbers_of(after_.cells[i]),
                        subject_.tolerance())) {
        reject("gets {} wrong when nobody needs {}; skip only the one that is absent",
               frame.cells[i].name, frame.cells[index].name);
      }
    }
  }

  void check_graph() {
    PassCall call = call_;
    call.graph = true;
    if (!subject_.uses_graphs()) {
      return;
    }
    if (const Cell* cell = differing(subject_.run(call, before_))) {
      reject(
          "gives other bits in {} when a CUDA graph replays it; enqueue all its work on "
          "pass.stream and leave none to the host, or clear support.graphs",
          cell->name);
    }
  }

  Subject& subject_;
  PassCall call_;
  Frame before_;
  Frame after_;
};

void check_recomputation(Subject& subject) {
  const PassCall recompute{.mode = Mode::recompute};
  const Frame start = subject.whole_frame();
  const Trial first(subject, {}, start);
  Trial again(subject, recompute, start);
  if (const Cell* cell = first.differing(again.after(), recompute)) {
    subject.reject(recompute, fmt::format("gives other bits in {} than in Mode::train; let the two "
                                          "differ only in the update of statistics",
                                          cell->name));
  }
  again.check_all();
}

void check_evaluation(Subject& subject) {
  Trial all(subject, kEvaluate, subject.whole_frame());
  all.check_all();
  const Part part = subject.specimen().is_loss ? Part::scores : Part::output;
  const std::vector<float> together = numbers_of(*all.after().find(part));
  const std::vector<float> alone =
      numbers_of(*subject.stage_and_run(kEvaluate, subject.frame_of({0})).find(part));
  if (!nearly_equal(alone, std::span(together).first(alone.size()), subject.tolerance())) {
    subject.reject(kEvaluate,
                   "makes a row's result depend on the other rows, some of which may be padding; "
                   "compute each row by itself, and do not divide by their number");
  }
}

}  // namespace

void check_rules(Subject& subject) {
  std::vector<std::int64_t> other_rows;
  for (std::int64_t row = 0; row < subject.specimen().options.rows; ++row) {
    other_rows.push_back(std::min(row + 1, subject.specimen().options.rows - 1));
  }
  Frame frame = subject.whole_frame();
  for (const PassCall& call : subject.training_calls()) {
    Trial trial(subject, call, frame);
    trial.check_all();
    frame = trial.after();
  }
  frame = subject.whole_frame();
  for (const PassCall& call : subject.training_calls()) {
    subject.trained(subject.whole_frame());  // Any state in the object is this frame's again.
    Trial trial(subject, call, frame);
    trial.check_interleaving(subject.frame_of(other_rows));
    frame = trial.after();
  }
  if (!subject.specimen().is_loss) {
    check_recomputation(subject);
  }
  check_evaluation(subject);
}

}  // namespace millrace::training
