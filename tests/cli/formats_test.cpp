// The first release wrote the files in version1/, and they are never written again: every later
// release must read all that is in them. The figures are those that the first release gave.

#include <filesystem>

#include <millrace/profile.hpp>

#include "cli/fixture.hpp"
#include "support/support.hpp"

namespace millrace::test {
namespace {

class VersionOne : public Program {
 protected:
  VersionOne() {
    std::filesystem::copy(MILLRACE_TESTS_DIR "/cli/version1", folder.path(),
                          std::filesystem::copy_options::recursive);
  }

  /// Later releases may add keys.
  static void expect_within(const Json& earlier, const Json& later) {
    const Json all = later.flatten();
    const Json wanted = earlier.flatten();
    for (const auto& entry : wanted.items()) {
      EXPECT_EQ(all.value(entry.key(), Json("absent")), entry.value()) << entry.key();
    }
  }

  /// Loads a file with `arguments`, which save it as "again" without a step.
  void expect_nothing_lost(const std::string& name, const std::string& arguments) const {
    ASSERT_EQ(json_of(arguments).at("losses").size(), 0);
    const Safetensors earlier = read_safetensors(folder / name);
    const Safetensors later = read_safetensors(folder / "again");
    EXPECT_TRUE(same_bits(later.tensors, earlier.tensors));
    for (const auto& [key, value] : earlier.metadata) {
      if (value.starts_with('{')) {
        expect_within(Json::parse(value), Json::parse(later.metadata.at(key)));
      } else if (key != "millrace.checkpoint.crc32") {
        EXPECT_EQ(later.metadata.at(key), value) << key;
      }
    }
  }

  void expect_losses(const std::string& arguments, const std::vector<double>& expected) const {
    EXPECT_LT(relative_error(json_of(arguments).at("losses").get<std::vector<double>>(), expected),
              1e-5);
  }
};

// millrace train --model cnn --widths 2,2,4 --image-size 4 --classes 3 --data synthetic --batch 8
//   --stages 2 --micro-batches 2 --threads 1 --optimizer adamw --lr 0.05 --lr-schedule cosine
//   --clip-grad-norm 0.5 --freeze bn1 --seed 5 --steps 6 --checkpoint run.ckpt
//   --save weights.safetensors
TEST_F(VersionOne, ACheckpointOpensWholeAndContinues) {
  expect_nothing_lost("run.ckpt", "train --resume run.ckpt --checkpoint again");
  expect_losses("train --resume run.ckpt --steps 12",
                {1.0776367, 0.9901940, 1.0355357, 1.0329087, 1.0113393, 0.9382972});
}

TEST_F(VersionOne, WeightsOpenWholeAndNameTheirModel) {
  expect_nothing_lost(
      "weights.safetensors",
      "train --weights weights.safetensors --data synthetic --steps 0 --save again");
  for (const std::string name : {"weights.safetensors", "run.ckpt"}) {
    EXPECT_NEAR(json_of("eval --data synthetic --weights " + name).at("loss"), 1.0796455, 1e-5);
  }
}

// millrace train --model mlp --widths 3 --image-size 2 --data photos --batch 2 --crop-fraction 0.5
//   --interpolation bicubic --save photos.safetensors
TEST_F(VersionOne, WeightsKeepTheirClassNamesAndTheirCrop) {
  expect_nothing_lost(
      "photos.safetensors",
      "train --weights photos.safetensors --data photos --batch 2 --steps 0 --save again");
}

// millrace train --model mlp --widths 3 --image-size 2 --classes 2 --data synthetic --batch 4
//   --threads 1 --optimizer sgd --momentum 0.9 --lr 0.1 --ensemble 2 --devices cpu:0 --steps 3
//   --checkpoint ensemble.ckpt
TEST_F(VersionOne, AnEnsemblesCheckpointOpensWholeAndContinues) {
  expect_nothing_lost("ensemble.ckpt", "train --resume ensemble.ckpt --checkpoint again");
  expect_losses("train --resume ensemble.ckpt --steps 6", {0.6722196, 0.6130068, 0.6498619});
}

// millrace plan --model cnn --widths 2,2,4 --image-size 4 --classes 3 --batch 8 --stages 2
//   --micro-batches 2 --threads 1 --save-profile profile.json
TEST_F(VersionOne, AProfileOpensWholeAndServesItsModel) {
  Profile::load(folder / "profile.json").save(folder / "again");
  expect_within(Json::parse(read_file(folder / "profile.json")),
                Json::parse(read_file(folder / "again")));
  EXPECT_GT(json_of("plan --weights weights.safetensors --batch 8 --stages 2 --micro-batches 2 "
                    "--profile profile.json")
                .at("step_seconds"),
            0);
}

#ifdef MILLRACE_SIMGPU_PROGRAM

// millrace-simgpu train --weights weights.safetensors --data synthetic --devices cuda:0 --batch 2
//   --steps 1 --autotune
TEST_F(VersionOne, AnAutotuneCacheKeepsItsChoicesBesideNewOnes) {
  program = MILLRACE_SIMGPU_PROGRAM;
  const std::string earlier = read_file(folder / "autotune.json");
  write_file(folder / "cache/millrace/autotune", earlier);
  const Finished finished = run(
      "train --weights weights.safetensors --data synthetic --devices cuda:0 --batch 3 --steps 1 "
      "--autotune");
  EXPECT_EQ(finished.status, 0);
  EXPECT_THAT(finished.err, Not(HasSubstr("autotune cache")));
  const Json later = Json::parse(read_file(folder / "cache/millrace/autotune"));
  expect_within(Json::parse(earlier), later);
  EXPECT_GT(later.at("choices").size(), Json::parse(earlier).at("choices").size());
}

#endif

}  // namespace
}  // namespace millrace::test
