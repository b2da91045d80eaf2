#include "plan/lower/code.hpp"

#include <algorithm>
#include <map>
#include <span>

namespace millrace::planning {
namespace {

using nn::Node;
using nn::NodeKind;

void append_buffers(std::vector<int>& list, const std::vector<int>& buffers) {
  std::copy_if(buffers.begin(), buffers.end(), std::back_inserter(list),
               [](int buffer) { return buffer != kNone; });
}

bool runs_forward(const Instruction& instruction) {
  return instruction.kind == InstructionKind::forward ||
         instruction.kind == InstructionKind::recompute;
}

/// One consumer's share of a value's gradient.
struct Term {
  int stage = 0;
  int buffer = kNone;
};

class Generator {
 public:
  /// Takes the results of nn::fuse_within_stages.
  Generator(const nn::Network& network, const StageGraph& graph, const CodeOptions& options)
      : nodes_(network.nodes),
        graph_(graph),
        options_(options),
        code_(graph.stages()),
        values_(graph.stages()),
        saved_(nodes_.size()),
        input_gradients_(nodes_.size()),
        terms_(nodes_.size()),
        members_(graph.stages()) {
    for (int node = 0; node < network.size(); ++node) {
      if (graph.stage_of[node] >= 0) {
        members_[graph.stage_of[node]].push_back(node);
      }
    }
    for (int stage = 0; stage < graph.stages(); ++stage) {
      forward(stage);
    }
    if (!options.training) {
      for (const nn::Output& output : network.outputs) {
        download(output.node);
      }
      return;
    }
    for (int stage = graph.stages() - 1; stage >= 0; --stage) {
      backward(stage);
    }
  }

  std::vector<StageCode> take() { return std::move(code_); }

 private:
  int new_buffer(int stage, const Buffer& buffer) {
    code_[stage].buffers.push_back(buffer);
    return static_cast<int>(code_[stage].buffers.size()) - 1;
  }

  /// A buffer for a node's value or its gradient.
  int new_value(int stage, int node, bool port = false) {
    const std::int64_t row_bytes = nodes_[node].kind == NodeKind::loss
                                       ? std::int64_t{sizeof(RowScore)}
                                       : element_count(nodes_[node].shape()) *
                                             size_of(core::activation_dtype(options_.precision));
    return new_buffer(stage, {.row_bytes = row_bytes, .port = port});
  }

  int sum(int stage, Phase phase, int node, int first, int second) {
    const int output = new_value(stage, node);
    code_[stage].instructions(phase).push_back(
        {.kind = InstructionKind::sum, .node = node, .output = output, .terms = {first, second}});
    return output;
  }

  [[nodiscard]] Instruction pass_of(int node, InstructionKind kind) const {
    return {.kind = kind, .node = node, .layer = nodes_[node].layer, .inner = nodes_[node].inner};
  }

  /// Appends a layer's pass, in two halves if the replicas must meet in the middle of it.
  void append_pass(int stage, Phase phase, Instruction instruction) {
    const nn::Node& node = nodes_[instruction.node];
    const core::Runs& runs = options_.runs;
    const bool needs_sums = runs_forward(instruction) || instruction.input_gradients[0] != kNone;
    if (runs.ranks > 1 && node.takes_statistics() && needs_sums) {
      instruction.table = new_buffer(stage, {.fixed_bytes = runs.ranks * runs.most_pieces() *
                                                            node.signature().piece_sum_bytes});
      instruction.half = core::Half::first;
      code_[stage].instructions(phase).push_back(instruction);
      instruction.half = core::Half::second;
    }
    code_[stage].instructions(phase).push_back(std::move(instruction));
  }

  int upload(int stage, int node) {
    std::vector<HostPort>& uploads = code_[stage].uploads;
    const auto same = [&](const HostPort& port) { return port.node == node; };
    if (const auto found = std::find_if(uploads.begin(), uploads.end(), same);
        found != uploads.end()) {
      return found->buffer;
    }
    Buffer buffer{.port = true};
    if (node == kNone) {
      buffer.fixed_bytes = sizeof(core::RandomKey);
    } else {
      const Field& field = nodes_[node].field;
      buffer.row_bytes = element_count(field.shape) * size_of(field.dtype);
    }
    uploads.push_back({node, new_buffer(stage, buffer)});
    return uploads.back().buffer;
  }

  void download(int node) {
    const int stage = graph_.stage_of[node];
    const int buffer = values_[stage].at(node);
    code_[stage].buffers[buffer].port = true;
    code_[stage].downloads.push_back({node, buffer});
  }

  /// What either of a node's gradient passes reads.
  [[nodiscard]] nn::Reads backward_reads(int node) const {
    if (nodes_[node].kind != NodeKind::layer || !nodes_[node].needs_gradient) {
      return {};
    }
    const nn::Signature& signature = nodes_[node].signature();
    const nn::Reads& first = signature.input_gradient_reads;
    const nn::Reads& second =
        nodes_[node].runs_weight_pass() ? signature.weight_gradient_reads : first;
    return {std::max(first.inputs, second.inputs), first.output || second.output,
            !signature.saved.empty() && (first.saved || second.saved)};
  }

  /// The port that receives a value is filled again while the stage runs a backward pass, so what
  /// that pass needs is copied out of it.
  int receive(int stage, int node) {
    const int from = graph_.stage_of[node];
    const int source = values_[from].at(node);
    code_[from].buffers[source].port = true;
    const int port = new_value(stage, node, true);
    code_[stage].receives.push_back({node, from, source, stage, port});
    const auto keeps = [&](int member) {
      const auto read = std::span(nodes_[member].inputs).first(backward_reads(member).inputs);
      return std::find(read.begin(), read.end(), node) != read.end();
    };
    const bool kept =
        options_.recompute || std::any_of(members_[stage].begin(), members_[stage].end(), keeps);
    return options_.training && kept ? sum(stage, Phase::forward, node, port, kNone) : port;
  }

  /// The buffer that holds a node's value on a stage. It is fetched at its first use.
  int value(int stage, int node) {
    if (const auto found = values_[stage].find(node); found != values_[stage].end()) {
      return found->second;
    }
    int buffer = kNone;
    if (nodes_[node].kind == NodeKind::target) {
      buffer = upload(stage, node);
    } else if (nodes_[node].kind == NodeKind::input) {
      const int raw = upload(stage, node);
      buffer = new_value(stage, node);
      code_[stage]
          .instructions(Phase::forward)
          .push_back(
              {.node = node, .layer = nodes_[node].layer, .inputs = {raw}, .output = buffer});
    } else {
      buffer = receive(stage, node);
    }
    return values_[stage][node] = buffer;
  }

  Instruction forward_instruction(int stage, int node, InstructionKind kind) {
    const nn::Signature& signature = nodes_[node].signature();
    Instruction instruction = pass_of(node, kind);
    for (const int input : nodes_[node].inputs) {
      instruction.inputs.push_back(value(stage, input));
    }
    instruction.output = values_[stage][node] = new_value(stage, node);
    for (const nn::SavedSpec& spec : signature.saved) {
      const nn::SavedSpec saved = spec.in(options_.precision, options_.runs.most_pieces());
      instruction.saved.push_back(options_.training || signature.always_saves
                                      ? new_buffer(stage, {saved.row_bytes, saved.fixed_bytes})
                                      : kNone);
    }
    saved_[node] = instruction.saved;
    if (signature.random && options_.training) {
      instruction.key = upload(stage, kNone);
    }
    return instruction;
  }

  void forward(int stage) {
    for (const int node : members_[stage]) {
      Instruction instruction = forward_instruction(stage, node, InstructionKind::forward);
      for (const int input : nodes_[node].inputs) {
        const bool wanted =
            options_.training && nodes_[node].needs_gradient && nodes_[input].needs_gradient;
        input_gradients_[node].push_back(wanted ? new_value(stage, input) : kNone);
        if (wanted) {
          terms_[input].push_back({stage, input_gradients_[node].back()});
        }
      }
      if (nodes_[node].kind == NodeKind::loss) {
        instruction.input_gradients = input_gradients_[node];
        download(node);
      }
      append_pass(stage, Phase::forward, std::move(instruction));
    }
  }

  /// Runs again those forward passes whose results the backward passes need.
  void recompute(int stage) {
    std::vector<bool> needed(nodes_.size(), false);
    const std::vector<int>& members = members_[stage];
    for (auto member = members.rbegin(); member != members.rend(); ++member) {
      const Node& node = nodes_[*member];
      const nn::Reads reads = backward_reads(*member);
      needed[*member] = needed[*member] || reads.output || reads.saved;
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        needed[node.inputs[i]] = needed[node.inputs[i]] || needed[*member] || i < reads.inputs;
      }
    }
    for (const int node : members) {
      if (needed[node]) {
        append_pass(stage, Phase::backward,
                    forward_instruction(stage, node, InstructionKind::recompute));
      }
    }
  }

  /// Adds a gradient's first terms, left to right, until at most `keep` of the first `count`
  /// remain.
  void fold(int stage, int node, std::size_t count, std::size_t keep) {
    std::vector<Term>& terms = terms_[node];
    for (; count > keep; --count) {
      terms[1].buffer = sum(stage, Phase::backward, node, terms[0].buffer, terms[1].buffer);
      terms.erase(terms.begin());
    }
  }

  Instruction gradient_instruction(int stage, int node, InstructionKind kind,
                                   const nn::Reads& reads) {
    const std::vector<Term>& terms = terms_[node];
    Instruction instruction = pass_of(node, kind);
    instruction.inputs.assign(nodes_[node].inputs.size(), kNone);
    instruction.output = reads.output ? values_[stage].at(node) : kNone;
    instruction.saved = reads.saved ? saved_[node] : std::vector<int>();
    instruction.terms = {terms[0].buffer, terms.size() > 1 ? terms[1].buffer : kNone};
    instruction.key = reads.key ? upload(stage, kNone) : kNone;
    for (std::size_t i = 0; i < reads.inputs; ++i) {
      instruction.inputs[i] = values_[stage].at(nodes_[node].inputs[i]);
    }
    return instruction;
  }

  void backward_instructions(int stage, int node) {
    const nn::Signature& signature = nodes_[node].signature();
    fold(stage, node, terms_[node].size(), signature.takes_two_terms ? 2 : 1);

    const std::vector<int>& wanted = input_gradients_[node];
    if (!signature.has_weight_pass ||
        std::count(wanted.begin(), wanted.end(), kNone) < std::ssize(wanted)) {
      Instruction instruction = gradient_instruction(stage, node, InstructionKind::input_gradient,
                                                     signature.input_gradient_reads);
      instruction.input_gradients = wanted;
      append_pass(stage, Phase::backward, std::move(instruction));
    }
    if (nodes_[node].runs_weight_pass()) {
      const bool split = !options_.split.empty() && options_.split[stage];
      code_[stage]
          .instructions(split ? Phase::weights : Phase::backward)
          .push_back(gradient_instruction(stage, node, InstructionKind::weight_gradient,
                                          signature.weight_gradient_reads));
    }
  }

  /// A value with several consumers gets a term of its gradient from each. They are always added in
  /// the model's order, so that the cut changes no bit. A stage that holds the first consumers can
  /// therefore add their terms and send one tensor; any other stage sends each term by itself.
  void send_gradient(int stage, int node) {
    std::vector<Term>& terms = terms_[node];
    const auto elsewhere = [&](const Term& term) { return term.stage != stage; };
    fold(stage, node, std::find_if(terms.begin(), terms.end(), elsewhere) - terms.begin(), 1);
    const int home = graph_.stage_of[node];
    for (Term& term : terms) {
      if (term.stage == stage) {
        code_[stage].buffers[term.buffer].port = true;
        const int port = new_value(home, node, true);
        code_[stage].sends.push_back({node, stage, term.buffer, home, port});
        term = {home, port};
      }
    }
  }

  void backward(int stage) {
    if (options_.recompute) {
      recompute(stage);
    }
    for (auto node = members_[stage].rbegin(); node != members_[stage].rend(); ++node) {
      if (nodes_[*node].kind == NodeKind::layer && nodes_[*node].needs_gradient) {
        backward_instructions(stage, *node);
      }
    }
    for (const Transfer& received : code_[stage].receives) {
      send_gradient(stage, received.node);
    }
  }

  const std::vector<Node>& nodes_;
  const StageGraph& graph_;
  const CodeOptions& options_;
  std::vector<StageCode> code_;
  std::vector<std::map<int, int>> values_;  ///< Per stage: node to buffer.
  std::vector<std::vector<int>> saved_;     ///< By node, as are `input_gradients_` and `terms_`.
  std::vector<std::vector<int>> input_gradients_;
  std::vector<std::vector<Term>> terms_;
  std::vector<std::vector<int>> members_;  ///< Per stage: its nodes.
};

}  // namespace

std::vector<int> Instruction::reads() const {
  std::vector<int> list;
  append_buffers(list, inputs);
  append_buffers(list, {terms[0], terms[1], key, half == core::Half::second ? table : kNone});
  if (kind == InstructionKind::input_gradient || kind == InstructionKind::weight_gradient) {
    append_buffers(list, saved);
    append_buffers(list, {output});
  }
  return list;
}

std::vector<int> Instruction::writes() const {
  std::vector<int> list;
  append_buffers(list, input_gradients);
  append_buffers(list, {half == core::Half::first ? table : kNone});
  if (runs_forward(*this)) {
    append_buffers(list, saved);
  }
  if (runs_forward(*this) || kind == InstructionKind::sum) {
    list.push_back(output);
  }
  return list;
}

std::vector<StageCode> generate_code(const nn::Network& network, const StageGraph& graph,
                                     const CodeOptions& options) {
  nn::Network fused = network;
  StageGraph placed = graph;
  nn::fuse_within_stages(fused, placed.stage_of, options.runs.ranks > 1);
  return Generator(fused, placed, options).take();
}

}  // namespace millrace::planning
