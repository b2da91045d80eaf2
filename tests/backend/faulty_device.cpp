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

  void prepare_conv(const ConvShape& shape, ConvPass pass) override {
    inner_->prepare_conv(shape, pass);
  }
  void conv_forward(const ConvShape& shape, const void* x, const void* w, void* y) override {
    inner_->conv_forward(shape, x, w, y);
  }
  void conv_input_gradient(const ConvShape& shape, const void* dy, const void* w,
                           void* dx) override {
    inner_->conv_input_gradient(shape, dy, w, dx);
  }
  void conv_weight_gradient(const ConvShape& shape, const void* x, const void* dy,
                            float* dw) override {
    inner_->conv_weight_gradient(shape, x, dy, dw);
  }
  void linear_forward(const LinearShape& shape, const void* x, const void* w, void* y) override {
    if (fault_ == Fault::slow_kernel) {
      dynamic_cast<cpu::Stream&>(stream_).enqueue(dawdle);
    }
    inner_->linear_forward(shape, x, w, y);
  }
  void linear_input_gradient(const LinearShape& shape, const void* dy, const void* w,
                             void* dx) override {
    inner_->linear_input_gradient(shape, dy, w, dx);
  }
  void linear_weight_gradient(const LinearShape& shape, const void* x, const void* dy,
                              float* dw) override {
    inner_->linear_weight_gradient(shape, x, dy, dw);
  }
  void add_bias(std::int64_t positions, std::int64_t channels, const float* bias,
                void* y) override {
    inner_->add_bias(positions, channels, bias, y);
  }
  void bias_gradient(std::int64_t positions, std::int64_t channels, const void* dy,
                     float* dbias) override {
    inner_->bias_gradient(positions, channels, dy, dbias);
  }
  void batch_norm_forward(const BatchNormForward& args) override {
    BatchNormForward changed = args;
    changed.epsilon *= fault_ == Fault::wrong_epsilon ? 2 : 1;
    inner_->batch_norm_forward(changed);
  }
  void batch_norm_backward(const BatchNormBackward& args) override {
    inner_->batch_norm_backward(args);
  }
  void add(std::int64_t count, Terms x, bool relu, void* y) override {
    inner_->add(count + (fault_ == Fault::overrun ? 1 : 0), x, relu, y);
  }
  void relu_backward(std::int64_t count, Terms dy, const void* y, void* dx) override {
    inner_->relu_backward(count - (fault_ == Fault::missed_tail && count > 1 ? 1 : 0), dy, y, dx);
  }
  void max_pool_forward(const PoolShape& shape, const void* x, void* y,
                        std::uint8_t* winners) override {
    inner_->max_pool_forward(shape, x, y, winners);
  }
  void max_pool_backward(const PoolShape& shape, Terms dy, const std::uint8_t* winners,
                         void* dx) override {
    inner_->max_pool_backward(shape, dy, winners, dx);
  }
  void average_pool_forward(const PoolShape& shape, const void* x, void* y) override {
    inner_->average_pool_forward(shape, x, y);
  }
  void average_pool_backward(const PoolShape& shape, Terms dy, void* dx) override {
    inner_->average_pool_backward(shape, dy, dx);
  }
  void upsample_forward(const UpsampleShape& shape, const void* x, void* y) override {
    inner_->upsample_forward(shape, x, y);
  }
  void upsample_backward(const UpsampleShape& shape, const void* dy, void* dx) override {
    inner_->upsample_backward(shape, dy, dx);
  }
  void transpose(std::int64_t rows, std::int64_t outer, std::int64_t inner, const void* x,
                 void* y) override {
    inner_->transpose(rows, outer, inner, x, y);
  }
  void copy_columns(const ColumnCopy& args) override { inner_->copy_columns(args); }
  void convert_input(const InputConversion& args) override { inner_->convert_input(args); }
  void dropout_forward(const DropoutForward& args) override { inner_->dropout_forward(args); }
  void dropout_backward(std::int64_t count, float probability, const void* dy,
                        const std::uint8_t* mask, void* dx) override {
    inner_->dropout_backward(count, probability, dy, mask, dx);
  }
  void cross_entropy(const LossPass& args) override { inner_->cross_entropy(args); }
  void mse(const LossPass& args) override { inner_->mse(args); }
  void slice_squares(std::int64_t slice_count, const ParameterSlice* slices, const float* gradients,
                     double* sums) override {
    inner_->slice_squares(slice_count, slices, gradients, sums);
  }
  void sum(std::int64_t count, const double* values, double* total) override {
    inner_->sum(count, values, total);
  }
  void update(const Update& args) override { inner_->update(args); }

 private:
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
