// Each process sees to one region of the elements: it receives the others' terms for that region,
// sums them in rank order, and hands the sums out. With one rank in each process the bits are those
// of the collective within a process.

#include "backend/cpu/joint_collective.hpp"

#include <algorithm>
#include <cstring>

#include "backend/cpu/collective.hpp"
#include "backend/cpu/stream.hpp"
#include "kernels/cpu/kernels.hpp"
#include "support/text.hpp"

namespace millrace::cpu {
namespace {

/// What one round receives from all the others, in floats. It bounds the scratch memory.
constexpr std::int64_t kRoundFloats = 1 << 20;
constexpr std::int64_t kShortestPiece = 1 << 14;

class JointCollective final : public core::Collective {
 public:
  JointCollective(int local_ranks, core::Place place, std::unique_ptr<core::Channel> channel)
      : local_ranks_(local_ranks),
        own_(place.index),
        processes_(place.count),
        channel_(std::move(channel)),
        piece_(std::max(kRoundFloats / processes_, kShortestPiece)),
        received_(piece_ * processes_),
        to_(processes_),
        from_(processes_) {}

  void run(core::Exchange exchange, std::span<const Part> parts, std::int64_t count) override {
    core::check_exchange(exchange, parts.size(), count, local_ranks_, local_ranks_ * processes_);
    std::vector<Stream*> streams;
    std::vector<float*> buffers;
    for (const Part& part : parts) {
      streams.push_back(&dynamic_cast<Stream&>(*part.stream));
      buffers.push_back(part.data);
    }
    rendezvous(streams);
    in_turn(*streams.front(), [=, this] { carry_out(exchange, buffers, count); });
    rendezvous(streams);
  }

  void pass(const End& end) override {
    in_turn(dynamic_cast<Stream&>(*end.stream), [end, this] {
      std::ranges::fill(to_, std::span<const std::byte>());
      std::ranges::fill(from_, std::span<std::byte>());
      if (end.sends) {
        to_[end.peer / local_ranks_] = end.data;
      } else {
        from_[end.peer / local_ranks_] = end.data;
      }
      channel_->all_to_all(to_, from_);
    });
  }

 private:
  /// The channel matches in order, so each task follows the one before, on whichever stream.
  void in_turn(Stream& stream, std::function<void()> task) {
    if (previous_) {
      stream.wait_for(previous_);
    }
    stream.enqueue(std::move(task));
    previous_ = stream.mark();
  }

  /// Only the first of a process's buffers takes part in the exchange between processes.
  void carry_out(core::Exchange exchange, const std::vector<float*>& buffers, std::int64_t count) {
    const std::int64_t share = count / (std::int64_t{local_ranks_} * processes_);
    const auto copy = [&](int to, int from, std::int64_t first, std::int64_t floats) {
      std::memcpy(buffers[to] + first, buffers[from] + first, floats * sizeof(float));
    };
    const auto share_start = [&](int local) { return (own_ * local_ranks_ + local) * share; };
    if (exchange == core::Exchange::all_gather) {
      for (int local = 1; local < local_ranks_; ++local) {
        copy(0, local, share_start(local), share);
      }
    } else {
      if (local_ranks_ > 1) {
        sum_into(buffers, buffers.front(), 0, count);
      }
      reduce_regions({buffers.front(), static_cast<std::size_t>(count)});
    }
    const bool scatters = exchange == core::Exchange::reduce_scatter;
    if (!scatters) {
      gather_regions({buffers.front(), static_cast<std::size_t>(count)});
    }
    for (int local = 1; local < local_ranks_; ++local) {
      copy(local, 0, scatters ? share_start(local) : 0, scatters ? share : count);
    }
  }

  [[nodiscard]] std::size_t region_size(std::span<float> all) const {
    return (all.size() + processes_ - 1) / processes_;
  }

  /// What one round handles of a process's region, from `offset` on. It may be empty.
  [[nodiscard]] std::span<float> piece_of(std::span<float> all, int process,
                                          std::size_t offset) const {
    const std::size_t end = std::min((process + 1) * region_size(all), all.size());
    const std::size_t begin = std::min(process * region_size(all) + offset, end);
    return all.subspan(begin, std::min<std::size_t>(piece_, end - begin));
  }

  void reduce_regions(std::span<float> all) {
    std::vector<float*> terms(processes_);
    for (std::size_t offset = 0; offset < region_size(all); offset += piece_) {
      const std::span<float> own = piece_of(all, own_, offset);
      for (int process = 0; process < processes_; ++process) {
        terms[process] = process == own_ ? own.data() : &received_[process * piece_];
        to_[process] = std::as_bytes(piece_of(all, process, offset));
        from_[process] = std::as_writable_bytes(std::span(terms[process], own.size()));
      }
      channel_->all_to_all(to_, from_);
      sum_into(terms, own.data(), 0, std::ssize(own));
    }
  }

  void gather_regions(std::span<float> all) {
    for (std::size_t offset = 0; offset < region_size(all); offset += piece_) {
      for (int process = 0; process < processes_; ++process) {
        to_[process] = std::as_bytes(piece_of(all, own_, offset));
        from_[process] = std::as_writable_bytes(piece_of(all, process, offset));
      }
      channel_->all_to_all(to_, from_);
    }
  }

  int local_ranks_;
  int own_;
  int processes_;
  std::unique_ptr<core::Channel> channel_;
  std::shared_ptr<Marker> previous_;

  // Scratch space. One exchange runs at a time, so they all share it.
  std::int64_t piece_;
  std::vector<float> received_;
  std::vector<std::span<const std::byte>> to_;
  std::vector<std::span<std::byte>> from_;
};

}  // namespace

std::unique_ptr<core::Collective> make_joint_collective(int local_ranks, core::Peers& peers) {
  std::unique_ptr<core::Channel> channel = peers.open_channel();
  if (!channel) {
    support::fail(
        "CPU devices in several processes exchange their data through MPI; make the group from "
        "MPI, or use GPUs");
  }
  return std::make_unique<JointCollective>(local_ranks, peers.place(), std::move(channel));
}

}  // namespace millrace::cpu
