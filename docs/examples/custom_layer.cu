// A layer and a loss with CUDA kernels of their own and a CPU path: checked, then trained on two
// stages. It uses the GPUs if there are any.

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>

#include <millrace/millrace.hpp>

namespace mr = millrace;

namespace {

// The kernels. Each work item is a function that the CPU can call too.

constexpr int kThreads = 128;

template <typename Item>
__global__ void each_kernel(Item item, std::int64_t count) {
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) {
    item(i);
  }
}

/// A block sums one column in a fixed order. Atomics would give other bits in every run.
template <typename Term>
__global__ void column_kernel(Term term, std::int64_t count, std::int64_t columns, float* sums) {
  __shared__ float partial[kThreads];
  float sum = 0;
  for (std::int64_t i = threadIdx.x * columns + blockIdx.x; i < count; i += kThreads * columns) {
    sum += term(i);
  }
  partial[threadIdx.x] = sum;
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      partial[threadIdx.x] += partial[threadIdx.x + half];
    }
  }
  if (threadIdx.x == 0) {
    sums[blockIdx.x] += partial[0];
  }
}

template <typename... Arguments>
void launch(const mr::PassContext& pass, std::int64_t blocks, void (*kernel)(Arguments...),
            Arguments... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = pass.stream;
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status != cudaSuccess) {  // The library cannot see the errors of this program's runtime.
    throw std::runtime_error(cudaGetErrorString(status));
  }
}

template <typename Item>
void for_each(const mr::PassContext& pass, std::int64_t count, Item item) {
  if (pass.gpu >= 0) {
    return launch(pass, (count + kThreads - 1) / kThreads, each_kernel<Item>, item, count);
  }
  for (std::int64_t i = 0; i < count; ++i) {
    item(i);
  }
}

template <typename Term>
void add_columns(const mr::PassContext& pass, std::int64_t count, std::int64_t columns, Term term,
                 float* sums) {
  if (pass.gpu >= 0) {
    return launch(pass, columns, column_kernel<Term>, term, count, columns, sums);
  }
  for (std::int64_t i = 0; i < count; ++i) {
    sums[i % columns] += term(i);
  }
}

/// Calls `body` with a value of the activations' type.
template <typename Body>
void with_type(const mr::PassContext& pass, Body body) {
  pass.precision == mr::Precision::bf16 ? body(__nv_bfloat16{}) : body(float{});
}

// The layer: y = x * sigmoid(beta * x), with a learned beta for each channel.

template <typename T>
struct SwishAt {
  explicit SwishAt(const mr::LayerPass& pass)
      : x(pass.inputs[0].get<T>()),
        beta(pass.parameters[0].get<float>()),
        channels(pass.parameters[0].count) {}

  __host__ __device__ float gate(std::int64_t i) const {
    return 1 / (1 + expf(-beta[i % channels] * float(x[i])));
  }
  /// The derivative of y by beta * x.
  __host__ __device__ float bend(std::int64_t i) const {
    return float(x[i]) * gate(i) * (1 - gate(i));
  }

  const T* x;
  const float* beta;
  std::int64_t channels;
};

template <typename T>
struct SwishForward {
  __host__ __device__ void operator()(std::int64_t i) const { y[i] = float(at.x[i]) * at.gate(i); }
  SwishAt<T> at;
  T* y;
};

template <typename T>
struct SwishInputGradient {
  __host__ __device__ void operator()(std::int64_t i) const {
    dx[i] = float(dy[i]) * (at.gate(i) + at.beta[i % at.channels] * at.bend(i));
  }
  SwishAt<T> at;
  const T* dy;
  T* dx;
};

template <typename T>
struct SwishBetaTerm {
  __host__ __device__ float operator()(std::int64_t i) const {
    return float(dy[i]) * float(at.x[i]) * at.bend(i);
  }
  SwishAt<T> at;
  const T* dy;
};

class Swish final : public mr::Layer {
 public:
  mr::LayerDescription describe(const std::vector<mr::Shape>& inputs) const override {
    if (inputs.size() != 1) {
      throw mr::InvalidArgument("Swish takes one input");
    }
    const auto elements = static_cast<double>(mr::element_count(inputs[0]));
    return {.output = inputs[0],
            .parameters = {{"beta", {inputs[0].back()}, {.value = 1}}},
            .flops = {10 * elements, 15 * elements, 15 * elements},
            .support = {.cuda = true, .bf16 = true}};
  }

  void forward(const mr::LayerPass& pass) const override {
    with_type(pass, [&]<typename T>(T) {
      for_each(pass, pass.output.count, SwishForward<T>{SwishAt<T>(pass), pass.output.get<T>()});
    });
  }

  void input_gradient(const mr::LayerPass& pass) const override {
    with_type(pass, [&]<typename T>(T) {
      for_each(pass, pass.output.count,
               SwishInputGradient<T>{SwishAt<T>(pass), pass.output_gradient.get<T>(),
                                     pass.input_gradients[0].get<T>()});
    });
  }

  void weight_gradient(const mr::LayerPass& pass) const override {
    with_type(pass, [&]<typename T>(T) {
      add_columns(pass, pass.output.count, pass.parameters[0].count,
                  SwishBetaTerm<T>{SwishAt<T>(pass), pass.output_gradient.get<T>()},
                  pass.parameter_gradients[0].get<float>());
    });
  }
};

// The loss: the squared hinge of each class against the rest.

template <typename T>
struct HingeRow {
  __host__ __device__ void operator()(std::int64_t row) const {
    const T* own = logits + row * classes;
    // Labels that were given in GPU memory may not have been checked.
    float loss = labels[row] >= 0 && labels[row] < classes ? 0 : NAN;
    std::int64_t best = 0;
    for (std::int64_t i = 0; i < classes; ++i) {
      const float sign = i == labels[row] ? 1.0F : -1.0F;
      const float miss = fmaxf(0, 1 - sign * float(own[i]));
      loss += miss * miss;
      best = float(own[i]) > float(own[best]) ? i : best;
      if (gradient != nullptr) {
        gradient[row * classes + i] = weight * -2 * sign * miss;
      }
    }
    scores[row] = {loss, best == labels[row] ? 1 : 0};
  }

  const T* logits;
  const std::int64_t* labels;
  std::int64_t classes;
  float weight;
  mr::RowScore* scores;
  T* gradient;
};

class SquaredHinge final : public mr::Loss {
 public:
  mr::LossDescription describe(const mr::Shape& logits, const mr::Field& target) const override {
    if (logits.size() != 1 || target.dtype != mr::DType::int64 || !target.shape.empty()) {
      throw mr::InvalidArgument("SquaredHinge takes a vector of logits and one label for each row");
    }
    return {.support = {.cuda = true, .bf16 = true}};
  }

  void score(const mr::LossPass& pass) const override {
    with_type(pass, [&]<typename T>(T) {
      for_each(pass, pass.rows,
               HingeRow<T>{pass.prediction.get<T>(), pass.target.get<std::int64_t>(),
                           pass.prediction.shape[0], pass.weight, pass.scores,
                           pass.gradient.get_if<T>()});
    });
  }
};

/// Points in a square. The class is whether the two coordinates have the same sign.
mr::TensorMap draw(std::int64_t rows, std::mt19937& random) {
  mr::TensorMap batch{{"points", mr::Tensor(mr::DType::float32, {rows, 2})},
                      {"labels", mr::Tensor(mr::DType::int64, {rows})}};
  std::uniform_real_distribution<float> coordinate(-2, 2);
  for (std::int64_t row = 0; row < rows; ++row) {
    const float x = batch["points"].values<float>()[2 * row] = coordinate(random);
    const float y = batch["points"].values<float>()[2 * row + 1] = coordinate(random);
    batch["labels"].values<std::int64_t>()[row] = x * y > 0 ? 1 : 0;
  }
  return batch;
}

}  // namespace

int main() try {
  const mr::Devices devices = mr::open_devices(mr::default_devices(2));
  const auto swish = std::make_shared<Swish>();
  const auto hinge = std::make_shared<SquaredHinge>();
  mr::check_layer(*swish, {{3, 7}}, devices);
  mr::check_loss(*hinge, {4}, {.dtype = mr::DType::int64}, devices);
  std::printf("the layer and the loss pass their checks on %s\n", devices.info(0).name.c_str());

  mr::Model model;
  mr::Value x = model.input("points", {2});
  x = model.layer("swish1", swish, {model.linear("fc1", x, {.features = 16})});
  x = model.layer("swish2", swish, {model.linear("fc2", x, {.features = 16})});
  model.loss(hinge, model.linear("fc3", x, {.features = 2}), model.labels("labels"));

  const mr::Plan plan =
      mr::plan(model, {.stages = 2, .batch = 64, .micro_batches = 4, .schedule = "zb-h1"});
  mr::Trainer trainer(plan, devices, mr::Adam{.lr = 0.02});
  std::mt19937 random(1);
  for (int step = 0; step < 80; ++step) {
    trainer.step(mr::views_of(draw(64, random)));
  }
  const mr::Evaluation result = trainer.evaluate(mr::views_of(draw(500, random)));
  const double accuracy = static_cast<double>(result.correct) / static_cast<double>(result.total);
  std::printf("loss %.3f, accuracy %.1f%%, swish1.beta[0] %.3f\n", result.loss, 100 * accuracy,
              trainer.weights().at("swish1.beta").values<float>()[0]);
  return accuracy > 0.9 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
