#include "backend/faulty_device.hpp"

#include "backend/cpu/stream.hpp"

namespace millrace::core {
namespace {

using test::Fault;

void dawdle() {
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
}

class FaultyOps final : public Ops {
 public:
  FaultyOps(std::unique_ptr<Ops> inner, Stream& stream, Fault fault)
      : inner_(std::move(inner)), stream_(stream), fault_(fault) {}

  void prepare_conv(const ConvShape& shape, PassKind pass) override {
    inner_->prepare_conv(shape, pass);
  }
  void run(const Primitive& primitive) override {
    Primitive changed = primitive;
    std::visit([this](auto& args) { this->spoil(args); }, changed);
    inner_->run(changed);
  }

 private:
  template <typename Args>
  void spoil(Args& /*args*/) {}
  void spoil(Linear& args) {
    if (fault_ == Fault::slow_kernel && args.pass == PassKind::forward) {
      dynamic_cast<cpu::Stream&>(stream_).enqueue(dawdle);
    }
  }
  void spoil(BatchNormForward& args) {
    args.norm.epsilon *= fault_ == Fault::wrong_epsilon ? 2 : 1;
  }
  void spoil(Add& args) { args.count += fault_ == Fault::overrun ? 1 : 0; }
  void spoil(ReluBackward& args) {
    args.count -= fault_ == Fault::missed_tail && args.count > 1 ? 1 : 0;
  }

  std::unique_ptr<Ops> inner_;
  Stream& stream_;
  Fault fault_;
};

class ShortCollective final : public Collective {
 public:
  explicit ShortCollective(std::unique_ptr<Collective> inner) : inner_(std::move(inner)) {}

  void run(Exchange exchange, std::span<const Part> parts, std::int64_t count) override {
    inner_->run(exchange, parts, count - 1);
  }

 private:
  std::unique_ptr<Collective> inner_;
};

class SlowCollective final : public Collective {
 public:
  explicit SlowCollective(std::unique_ptr<Collective> inner) : inner_(std::move(inner)) {}

  void run(Exchange exchange, std::span<const Part> parts, std::int64_t count) override {
    inner_->run(exchange, parts, count);
    for (const Part& part : parts) {
      dynamic_cast<cpu::Stream&>(*part.stream).enqueue(dawdle);
    }
  }

 private:
  std::unique_ptr<Collective> inner_;
};

class FaultyDevice final : public Device {
 public:
  FaultyDevice(std::shared_ptr<Device> inner, Fault fault)
      : inner_(std::move(inner)), fault_(fault) {}

  [[nodiscard]] const DeviceInfo& info() const override { return inner_->info(); }
  [[nodiscard]] Traits traits() const override { return inner_->traits(); }
  std::int64_t free_bytes() override { return inner_->free_bytes(); }
  Memory allocate(std::int64_t bytes) override { return inner_->allocate(bytes); }
  Memory allocate_pinned(std::int64_t bytes) override { return inner_->allocate_pinned(bytes); }
  std::unique_ptr<Stream> create_stream(StreamRole role) override {
    return inner_->create_stream(role);
  }
  std::unique_ptr<Event> create_event(EventKind kind) override {
    return inner_->create_event(kind);
  }

  std::unique_ptr<Ops> create_ops(Stream& stream, const OpsOptions& options) override {
    if (fault_ == Fault::no_ops) {
      throw DeviceError("the library did not load");
    }
    return std::make_unique<FaultyOps>(inner_->create_ops(stream, options), stream, fault_);
  }

  void connect(Device& peer) override {
    if (fault_ == Fault::broken_link) {
      throw DeviceError("the link is down");
    }
    inner_->connect(*dynamic_cast<FaultyDevice&>(peer).inner_);
  }

  std::unique_ptr<Collective> create_collective(std::span<Device* const> ranks) override {
    std::vector<Device*> inner_ranks;
    for (Device* rank : ranks) {
      inner_ranks.push_back(dynamic_cast<FaultyDevice&>(*rank).inner_.get());
    }
    std::unique_ptr<Collective> collective = inner_->create_collective(inner_ranks);
    if (fault_ == Fault::short_sum) {
      return std::make_unique<ShortCollective>(std::move(collective));
    }
    if (fault_ == Fault::slow_sum) {
      return std::make_unique<SlowCollective>(std::move(collective));
    }
    return collective;
  }

 private:
  std::shared_ptr<Device> inner_;
  Fault fault_;
};

}  // namespace
}  // namespace millrace::core

std::shared_ptr<millrace::core::Device> millrace::test::with_fault(
    std::shared_ptr<core::Device> inner, Fault fault) {
  return std::make_shared<core::FaultyDevice>(std::move(inner), fault);
}
