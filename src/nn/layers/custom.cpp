#include "nn/layers/custom.hpp"

#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {

void refuse_operand(std::string_view name, DType dtype, std::size_t element_bytes) {
  if (element_bytes == 0) {
    support::fail(
        "it asks for {}, which this pass does not get; declare what it reads in the description, "
        "and take gradients that nobody may need with get_if",
        name);
  }
  support::fail(
      "it takes {} as elements of {} bytes, but that holds {}; choose the type by its dtype", name,
      element_bytes, to_string(dtype));
}

Random LayerPass::random() const {
  if (key.position == nullptr) {
    support::fail(
        "it asks for random numbers, which this pass does not get; set `random` in the "
        "description, and draw none when evaluating");
  }
  return key;
}

void Layer::weight_gradient(const LayerPass& /*pass*/) const {
  support::fail("it has parameters but no such pass; override it, or set fused_gradients");
}

namespace nn {
namespace {

static_assert(offsetof(core::RandomKey, first_row) == sizeof(std::uint64_t));

/// What an operand is in every pass.
struct Form {
  std::string name;
  Storage storage;

  template <typename Void>
  [[nodiscard]] Operand<Void> at(Void* data, const Pass& pass) const {
    return {data, storage.dtype.value_or(core::activation_dtype(pass.precision)), storage.shape,
            element_count(storage.shape) * (storage.per_row ? pass.rows : 1), name};
  }
};

Form activation_form(std::string name, const Shape& shape) {
  return {std::move(name), {shape, std::nullopt}};
}

/// Those past the end of `addresses` are absent.
template <typename Void, typename Address>
std::vector<Operand<Void>> operands_at(const std::vector<Form>& forms,
                                       const std::vector<Address>& addresses, const Pass& pass) {
  std::vector<Operand<Void>> operands;
  operands.reserve(forms.size());
  for (std::size_t i = 0; i < forms.size(); ++i) {
    operands.push_back(forms[i].at<Void>(i < addresses.size() ? addresses[i] : nullptr, pass));
  }
  return operands;
}

/// What a user's layer and a user's loss share.
class Custom : public Layer {
 protected:
  Custom(std::string name, const std::optional<Storage>& workspace)
      : name_(std::move(name)), workspace_{"workspace", workspace.value_or(Storage{{0}})} {}

  [[nodiscard]] PassContext context_of(const Pass& pass) const {
    const bool has_workspace = signature().workspace.bytes(1) > 0;
    return {static_cast<CUstream_st*>(pass.stream->native_handle()),
            pass.device->gpu,
            pass.precision,
            pass.mode,
            pass.rows,
            workspace_.at(has_workspace ? pass.workspace : nullptr, pass)};
  }

  /// Runs `call` in the stream's order, which may be later and on another thread.
  template <typename Call>
  void submit(const char* method, const Pass& pass, Call call) const {
    pass.stream->run_foreign([this, method, device = pass.device, call = std::move(call)] {
      const auto fail = [&](const char* cause) {
        support::fail<DeviceError>("layer '{}' failed in {} on {}: {}", name_, method, device->name,
                                   cause);
      };
      try {
        call();
      } catch (const std::exception& error) {
        fail(error.what());
      } catch (...) {
        fail("it threw something that is no std::exception");
      }
    });
  }

 private:
  std::string name_;
  Form workspace_;
};

class CustomLayer final : public Custom {
 public:
  CustomLayer(const std::string& name, std::shared_ptr<const millrace::Layer> layer,
              const LayerDescription& description, const std::vector<Shape>& inputs,
              std::uint32_t id)
      : Custom(name, description.workspace),
        layer_(std::move(layer)),
        id_(id),
        output_(activation_form("output", description.output)),
        output_gradient_(activation_form("output_gradient", description.output)) {
    declare() = signature_of(description, inputs.size());
    const auto add = [](std::vector<Form>& forms, const char* field, Storage storage) {
      forms.push_back({fmt::format("{}[{}]", field, forms.size()), std::move(storage)});
    };
    for (const Shape& shape : inputs) {
      add(inputs_, "inputs", {shape, std::nullopt});
      add(input_gradients_, "input_gradients", {shape, std::nullopt});
    }
    for (const Storage& saved : description.saved) {
      add(saved_, "saved", saved);
    }
    for (const StateDescription& parameter : description.parameters) {
      add(parameters_, "parameters", {.shape = parameter.shape, .per_row = false});
      add(gradients_, "parameter_gradients", {.shape = parameter.shape, .per_row = false});
    }
    for (const StateDescription& statistic : description.statistics) {
      add(statistics_, "statistics", {.shape = statistic.shape, .per_row = false});
    }
  }

  void forward(const Pass& pass) const override {
    submit("forward", pass, [this, own = translate(pass, false)] { layer_->forward(own); });
  }

  void input_gradient(const Pass& pass) const override {
    submit("input_gradient", pass, [this, own = translate(pass, !signature().has_weight_pass)] {
      layer_->input_gradient(own);
    });
  }

  void weight_gradient(const Pass& pass) const override {
    submit("weight_gradient", pass,
           [this, own = translate(pass, true)] { layer_->weight_gradient(own); });
  }

 private:
  [[nodiscard]] LayerPass translate(const Pass& pass, bool adds_gradients) const {
    return {context_of(pass),
            operands_at<const void>(inputs_, pass.inputs, pass),
            output_.at(pass.output, pass),
            operands_at<void>(saved_, pass.saved, pass),
            operands_at<const void>(parameters_, pass.parameters, pass),
            operands_at<void>(statistics_, pass.statistics, pass),
            output_gradient_.at(pass.output_gradient.first, pass),
            operands_at<void>(input_gradients_, pass.input_gradients, pass),
            operands_at<void>(gradients_, adds_gradients ? pass.gradients : std::vector<float*>(),
                              pass),
            {reinterpret_cast<const std::uint64_t*>(pass.key), id_}};
  }

  std::shared_ptr<const millrace::Layer> layer_;
  std::uint32_t id_;
  Form output_;
  Form output_gradient_;
  std::vector<Form> inputs_;
  std::vector<Form> input_gradients_;
  std::vector<Form> saved_;
  std::vector<Form> parameters_;
  std::vector<Form> gradients_;
  std::vector<Form> statistics_;
};

class CustomLoss final : public Custom {
 public:
  CustomLoss(const std::string& name, std::shared_ptr<const millrace::Loss> loss,
             const LossDescription& description, const Shape& prediction, const Field& target,
             float weight)
      : Custom(name, description.workspace),
        loss_(std::move(loss)),
        weight_(weight),
        prediction_(activation_form("prediction", prediction)),
        gradient_(activation_form("gradient", prediction)),
        target_{"target", {target.shape, target.dtype}} {
    declare() = signature_of(description, prediction);
  }

  void forward(const Pass& pass) const override {
    const LossPass own{context_of(pass),
                       prediction_.at(pass.inputs[0], pass),
                       target_.at(pass.inputs[1], pass),
                       static_cast<RowScore*>(pass.output),
                       gradient_.at(pass.input_gradients[0], pass),
                       weight_};
    submit("score", pass, [this, own] { loss_->score(own); });
  }

 private:
  std::shared_ptr<const millrace::Loss> loss_;
  float weight_;
  Form prediction_;
  Form gradient_;
  Form target_;
};

}  // namespace

LayerPointer make_custom_layer(const std::string& name,
                               std::shared_ptr<const millrace::Layer> layer,
                               const std::vector<Shape>& inputs, std::uint32_t id) {
  if (!layer || inputs.empty()) {
    support::fail("it is null or has no input; give a Layer and at least one input");
  }
  const LayerDescription description = layer->describe(inputs);
  return std::make_shared<CustomLayer>(name, std::move(layer), description, inputs, id);
}

LayerPointer make_custom_loss(const std::string& name, std::shared_ptr<const millrace::Loss> loss,
                              const Shape& prediction, const Field& target, float weight) {
  if (!loss) {
    support::fail("it is null; give a Loss");
  }
  const LossDescription description = loss->describe(prediction, target);
  return std::make_shared<CustomLoss>(name, std::move(loss), description, prediction, target,
                                      weight);
}

}  // namespace nn

Value Model::layer(const std::string& name, std::shared_ptr<const Layer> layer,
                   const std::vector<Value>& inputs) {
  return nn::append_layer(*network_, name, inputs, [&](const std::vector<Shape>& shapes) {
    return nn::make_custom_layer(name, std::move(layer), shapes, nn::next_random_id(*network_));
  });
}

void Model::loss(std::shared_ptr<const Loss> loss, Value prediction, Value target, float weight) {
  nn::append_loss(*network_, nn::LossKind::custom, prediction, target, weight,
                  [&](const std::string& name, const Shape& shape, const Field& field) {
                    return nn::make_custom_loss(name, std::move(loss), shape, field, weight);
                  });
}

}  // namespace millrace
