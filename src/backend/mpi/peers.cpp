#include <algorithm>
#include <limits>
#include <system_error>
#include <thread>

#include "backend/mpi/mpi.hpp"
#include "backend/mpi/poller.hpp"
#include "support/text.hpp"

namespace millrace::mpi {
namespace {

/// The number of tags that the MPI standard guarantees.
constexpr int kTags = 32768;
/// The channel that stands for `all_gather`.
constexpr int kHostChannel = 0;

int message_size(std::size_t bytes) {
  if (bytes > std::numeric_limits<int>::max()) {
    support::fail<DeviceError>("MPI cannot carry {} in one message; send less at a time",
                               support::format_bytes(static_cast<std::int64_t>(bytes)));
  }
  return static_cast<int>(bytes);
}

/// Calls `start` for each piece of a buffer that fits one message.
template <typename Byte, typename Start>
void for_each_piece(std::span<Byte> bytes, Start start) {
  constexpr std::size_t kPiece = 1 << 30;
  for (std::size_t done = 0; done < bytes.size(); done += kPiece) {
    start(&bytes[done], static_cast<int>(std::min(kPiece, bytes.size() - done)));
  }
}

class MpiChannel final : public core::Channel {
 public:
  MpiChannel(Poller& poller, int number) : poller_(poller), number_(number) {}
  ~MpiChannel() override { poller_.close_channel(number_); }

  void announce() override { poller_.announce(number_); }

  void all_to_all(std::span<const std::span<const std::byte>> to,
                  std::span<const std::span<std::byte>> from) override {
    poller_.run([=, tag = number_ % kTags](const Session& session) {
      const auto [own, size] = session.place;
      std::vector<MPI_Request> requests;
      // Each rank starts at another peer, so that none is everybody's first.
      for (int distance = 1; distance < size; ++distance) {
        const int source = (own + size - distance) % size;
        const int target = (own + distance) % size;
        for_each_piece(from[source], [&](std::byte* data, int bytes) {
          check(
              MPI_Irecv(data, bytes, MPI_BYTE, source, tag, session.work, &requests.emplace_back()),
              "MPI_Irecv");
        });
        for_each_piece(to[target], [&](const std::byte* data, int bytes) {
          check(
              MPI_Isend(data, bytes, MPI_BYTE, target, tag, session.work, &requests.emplace_back()),
              "MPI_Isend");
        });
      }
      return requests;
    });
  }

 private:
  Poller& poller_;
  int number_;
};

class MpiPeers final : public core::Peers {
 public:
  /// The thread shares the poller, so that it can be left behind inside a call that never returns.
  MpiPeers(std::optional<int> communicator, const ProcessOptions& options)
      : poller_(std::make_shared<Poller>(options, arrivals)),
        thread_([poller = poller_, communicator] { poller->serve(communicator); }) {}

  ~MpiPeers() override {
    host_channel_.reset();
    if (poller_->stop()) {
      thread_.join();
    } else {
      thread_.detach();
    }
  }

  /// Separate from the constructor, so that the destructor cleans up after a failure.
  void await_start() { place_ = poller_->await_start(); }

  [[nodiscard]] core::Place place() const override { return place_; }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    poller_->announce(kHostChannel);
    poller_->run([own, all, size = message_size(own.size())](const Session& session) {
      std::vector<MPI_Request> requests(1);
      check(MPI_Iallgather(own.data(), size, MPI_BYTE, all.data(), size, MPI_BYTE, session.work,
                           requests.data()),
            "MPI_Iallgather");
      return requests;
    });
  }

  std::unique_ptr<core::Channel> open_channel() override {
    return std::make_unique<MpiChannel>(*poller_, ++channels_);
  }

  core::Channel* host_channel() override { return host_channel_.get(); }

  void require_alive() override { poller_->require_alive(); }

  void set_roles(const std::vector<std::string>& roles) override { poller_->set_roles(roles); }

  void abandon(const std::string& reason, int status) override {
    poller_->abandon({fmt::format("rank {} failed: {}", place_.index, reason), status});
  }

 private:
  std::shared_ptr<Poller> poller_;
  std::unique_ptr<MpiChannel> host_channel_ = std::make_unique<MpiChannel>(*poller_, kHostChannel);
  std::thread thread_;
  core::Place place_;
  int channels_ = kHostChannel;
};

}  // namespace

std::shared_ptr<core::Peers> join(std::optional<int> communicator, const ProcessOptions& options) {
  try {
    auto peers = std::make_shared<MpiPeers>(communicator, options);
    peers->await_start();
    return peers;
  } catch (const std::system_error& error) {
    support::fail<DeviceError>("the thread for MPI cannot start ({}); raise the limit on threads",
                               error.what());
  }
}

}  // namespace millrace::mpi
