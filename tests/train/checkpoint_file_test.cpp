// What is refused, and what survives, whatever the device.

#include <sys/resource.h>

#include <csignal>

#include <gmock/gmock.h>

#include <millrace/checkpoint.hpp>
#include <millrace/safetensors.hpp>

#include "data/scratch.hpp"
#include "train/training.hpp"

namespace millrace::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class CheckpointFiles : public testing::Test {
 protected:
  CheckpointFiles() {
    step(trainer);
    save_checkpoint(trainer, path, {.position = {2, 12}, .metadata = {{"note", "naïve"}}});
  }

  void step(Trainer& stepped) const { stepped.step(views_of(random_batch(model, 4, 0))); }

  [[nodiscard]] Trainer fresh(const Optimizer& optimizer = Adam{.lr = 0.01},
                              const TrainerOptions& options = {}) const {
    return make_trainer(model, {{.batch = 4}, optimizer, options});
  }

  /// Files may then grow to half the checkpoint. Returns the limit before.
  [[nodiscard]] rlimit limit_file_size() const {
    rlimit before{};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit half{read_file(path).size() / 2, before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &half);
    return before;
  }

  ScratchFolder folder;
  std::string path = folder / "run";
  Model model = chain(2, 3);
  Trainer trainer = fresh();
};

TEST_F(CheckpointFiles, TellWhatTheyHold) {
  const CheckpointInfo info = read_checkpoint_info(path);
  EXPECT_EQ(info.steps, 1);
  EXPECT_EQ(info.members, 0);
  EXPECT_EQ(std::get<Adam>(info.optimizer).lr, 0.01);
  EXPECT_EQ(info.position, (LoaderPosition{2, 12}));
  EXPECT_THAT(info.metadata, ElementsAre(testing::Pair("note", "naïve")));
  EXPECT_ERROR(save_checkpoint(trainer, path, {.metadata = {{"millrace.checkpoint.x", ""}}}),
               InvalidArgument, "the format's own");
}

TEST_F(CheckpointFiles, KeepTheCallersOwnTensorsApartFromTheModels) {
  const TensorMap extra{{"fc0.weight", random_tensor({5}, 1)}, {"seen", random_bytes({2, 3}, 2)}};
  save_checkpoint(trainer, path, {.extra = extra});
  EXPECT_TRUE(read_safetensors(path).tensors.contains("extra/fc0.weight"));
  EXPECT_TRUE(same_bits(read_checkpoint_info(path).extra, extra));
  EXPECT_TRUE(same_bits(read_weights(path).models.at(0), trainer.weights()));
  Trainer other = fresh();
  EXPECT_TRUE(same_bits(load_checkpoint(other, path).extra, extra));
  EXPECT_TRUE(same_bits(other.weights(), trainer.weights()));

  Model clashing;
  clashing.mse(clashing.linear("extra/fc", clashing.input("x", {2}), {.features = 2}),
               clashing.target("y", {2}));
  Trainer refused = make_trainer(clashing, {{.batch = 4}});
  EXPECT_ERROR(save_checkpoint(refused, path), InvalidArgument, "'extra/'", "rename the layer");
}

TEST_F(CheckpointFiles, ServeAsWeights) {
  Trainer scorer = make_trainer(model, {{.batch = 4, .inference_only = true}});
  EXPECT_ERROR(load_checkpoint(scorer, path), InvalidArgument, "load_weights");
  scorer.load_weights(path);
  EXPECT_TRUE(same_bits(scorer.weights(), trainer.weights()));
}

TEST_F(CheckpointFiles, RestoreTheirSettingsUnlessToldToKeepTheTrainers) {
  trainer.set_learning_rate(0.002);
  save_checkpoint(trainer, path);
  const TensorMap rows = random_batch(model, 4, 1);
  std::vector<std::string> warnings;
  Trainer other = fresh(Adam{.lr = 0.5},
                        {.on_warning = [&](const std::string& text) { warnings.push_back(text); }});
  load_checkpoint(other, path, {.keep_settings = true});
  EXPECT_EQ(other.step(views_of(rows)).learning_rate(), 0.5);
  load_checkpoint(other, path);
  EXPECT_EQ(other.step(views_of(rows)).learning_rate(), 0.002);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("lr 0.002 (the trainer had 0.5)")));
}

TEST_F(CheckpointFiles, AFlippedBitInAnyByteIsNoticed) {
  const std::string whole = read_file(path);
  Trainer other = fresh();
  const TensorMap before = other.weights();
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] = static_cast<char>(damaged[at] ^ (1 << at % 8));
    if (whole[at] == ' ' && damaged[at] == '\0') {
      continue;  // That only ends the header's padding early.
    }
    write_file(path, damaged);
    EXPECT_THROW(load_checkpoint(other, path), DataError) << "byte " << at;
  }
  EXPECT_ERROR(load_checkpoint(other, path), DataError, path, "checksum");
  EXPECT_ERROR(other.load_weights(path), DataError, path, "checksum");
  EXPECT_TRUE(same_bits(other.weights(), before));
  EXPECT_EQ(other.steps(), 0);
}

TEST_F(CheckpointFiles, ThatDoNotFitAreNamedAndChangeNothing) {
  Trainer other = fresh(Sgd{.momentum = 0.9});
  const TensorMap before = other.weights();
  EXPECT_ERROR(load_checkpoint(other, path), DataError, "state of adam", "is sgd with momentum");
  Trainer wider = make_trainer(chain(2, 5), {{.batch = 4}});
  EXPECT_ERROR(load_checkpoint(wider, path), DataError, path,
               "fc0.weight is [3, 3] and not [5, 5]");

  Safetensors contents = read_safetensors(path);
  write_file(path, read_file(path).substr(0, read_file(path).size() - 1));
  EXPECT_ERROR(load_checkpoint(other, path), DataError, "truncated");
  contents.metadata.at("millrace.checkpoint.version") = "2";
  write_safetensors(path, contents);
  EXPECT_ERROR(load_checkpoint(other, path), DataError, "version 2", "upgrade");
  trainer.save_weights(path);
  EXPECT_ERROR(load_checkpoint(other, path), DataError, "not a checkpoint", "load_weights");
  EXPECT_TRUE(same_bits(other.weights(), before));
  EXPECT_EQ(other.steps(), 0);
}

TEST_F(CheckpointFiles, AreNeitherSavedNorLoadedWhileGradientsAccumulate) {
  trainer.forward_backward(views_of(random_batch(model, 4, 1)), Accumulate::more);
  EXPECT_ERROR(save_checkpoint(trainer, path), InvalidArgument, "save after update");
  EXPECT_ERROR(load_checkpoint(trainer, path), InvalidArgument, "load after update");
  trainer.update();
  save_checkpoint(trainer, path);
  EXPECT_EQ(read_checkpoint_info(path).steps, 2);
}

TEST_F(CheckpointFiles, AreNeverReplacedByAStateThatIsNotFinite) {
  const std::string before = read_file(path);
  Trainer overflowing = fresh(Sgd{.lr = 1e38, .weight_decay = 1e9});
  step(overflowing);
  EXPECT_ERROR(save_checkpoint(overflowing, path), NumericError, "not finite after step 1");

  // The square of a huge gradient overflows, and Adam's step becomes 0.
  TensorMap rows = random_batch(model, 4, 0);
  for (float& value : rows.at("x").values<float>()) {
    value *= 1e25F;
  }
  trainer.step(views_of(rows));
  EXPECT_ERROR(save_checkpoint(trainer, path), NumericError, "the optimizer's state of");

  rows.at("x").values<float>()[0] = NAN;
  Trainer diverged = fresh();
  EXPECT_ERROR((diverged.step(views_of(rows)), save_checkpoint(diverged, path)), NumericError,
               "step 1");
  EXPECT_TRUE(read_file(path) == before);
}

TEST_F(CheckpointFiles, SurviveAFullDiskAndTrainingGoesOn) {
  step(trainer);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const rlimit before = limit_file_size();
  const testing::AssertionResult refused =
      throws([&] { save_checkpoint(trainer, path); }, typeid(Error), {"cannot write", "unchanged"});
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(refused);
  EXPECT_EQ(read_checkpoint_info(path).steps, 1);
  EXPECT_EQ(folder.entries(), 1);

  step(trainer);
  save_checkpoint(trainer, path);
  EXPECT_EQ(read_checkpoint_info(path).steps, 3);
}

TEST_F(CheckpointFiles, SurviveAKillHalfwayThroughASave) {
  const std::string before = read_file(path);
  const auto die_saving = [&] {
    Trainer own = fresh();  // A child has none of its parent's threads.
    std::signal(SIGXFSZ, [](int /*signal*/) { std::raise(SIGKILL); });
    static_cast<void>(limit_file_size());
    save_checkpoint(own, path);
  };
  { const Trainer ended = std::move(trainer); }
  EXPECT_EXIT(die_saving(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(folder.entries(), 2) << "the partial file shows that the save had begun";
  EXPECT_TRUE(read_file(path) == before);
  Trainer other = fresh();
  EXPECT_EQ(load_checkpoint(other, path).steps, 1);
}

TensorMap renamed(const TensorMap& tensors, const std::string& prefix) {
  TensorMap all;
  for (const auto& [name, tensor] : tensors) {
    all[prefix + name] = tensor;
  }
  return all;
}

TEST(PretrainedWeights, LoadUnderTheWrappersOfPyTorch) {
  const ScratchFolder folder;
  const TensorMap given = initial_weights(small_resnet(), 9);
  for (const char* prefix : {"module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."}) {
    write_safetensors(folder / "w", {renamed(given, prefix)});
    Trainer trainer = make_trainer(small_resnet(), {{.batch = 4}});
    trainer.load_weights(folder / "w");
    EXPECT_TRUE(same_bits(trainer.weights(), given)) << prefix;
    EXPECT_TRUE(same_bits(read_weights(folder / "w").models.at(0), given)) << prefix;
  }
}

TEST(PretrainedWeights, KeepAPrefixThatIsTheModelsOwn) {
  Model model;
  const Value x = model.linear("module.fc", model.input("x", {2}), {.features = 2});
  model.mse(x, model.target("y", {2}));
  const TensorMap given = initial_weights(model, 9);
  for (const char* prefix : {"", "module."}) {
    Trainer trainer = make_trainer(model, {{.batch = 4}});
    trainer.set_weights(renamed(given, prefix));
    EXPECT_TRUE(same_bits(trainer.weights(), given)) << prefix;
  }
}

TEST(PretrainedWeights, MayBeOfAnyFloatingType) {
  Trainer trainer = make_trainer(chain(1), {{.batch = 4}});
  TensorMap given = trainer.weights();
  // 1, -2, 0.5 and 0 in each type.
  for (const auto& [dtype, bits] :
       {std::pair{DType::float16, std::array<std::uint16_t, 4>{0x3C00, 0xC000, 0x3800, 0}},
        {DType::bfloat16, {0x3F80, 0xC000, 0x3F00, 0}}}) {
    given["fc0.bias"] = Tensor(TensorView{bits.data(), dtype, {4}});
    trainer.set_weights(given);
    const TensorMap loaded = trainer.weights();
    const std::span<const float> bias = loaded.at("fc0.bias").values<float>();
    EXPECT_THAT(std::vector(bias.begin(), bias.end()), ElementsAre(1, -2, 0.5, 0));
  }
  given["fc0.bias"] = Tensor(DType::uint8, {4});
  EXPECT_ERROR(trainer.set_weights(given), DataError, "fc0.bias is uint8 and not a float");
}

TEST(PretrainedWeights, LeaveSkippedLayersAsInitialised) {
  const Model model = small_resnet();
  TensorMap expected = initial_weights(model, 9);
  TensorMap given = expected;
  given["fc.weight"] = random_tensor({1000, 8}, 1);
  given["head.weight"] = random_tensor({2}, 2);
  given.erase("fc.bias");
  for (const char* name : {"fc.weight", "fc.bias"}) {
    expected[name] = initial_weights(model, 4).at(name);
  }
  Trainer trainer = make_trainer(model, {.plan = {.batch = 4}, .options = {.seed = 4}});
  EXPECT_ERROR(trainer.set_weights(given), DataError, "Missing: fc.bias", "Extra: head.weight",
               "fc.weight is [1000, 8] and not [4, 8]");
  EXPECT_ERROR(trainer.set_weights(given, {.skip = {"f"}}), InvalidArgument, "'f' to skip");
  trainer.set_weights(renamed(given, "module."), {.skip = {"fc", "he*"}});
  EXPECT_TRUE(same_bits(trainer.weights(), expected));
}

}  // namespace
}  // namespace millrace::test
