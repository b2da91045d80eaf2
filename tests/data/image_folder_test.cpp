#include <malloc.h>

#include <set>

#include <gmock/gmock.h>

#include "data/checks.hpp"
#include "data/image_files.hpp"
#include "data/scratch.hpp"

namespace millrace::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class ImageFolders : public ::testing::Test {
 protected:
  /// One grey pixel each, numbered from 1 in the order given.
  void write_dots(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      write_file(folder / name, png_contents(plain_picture(1, 1, {++dots_})));
    }
  }

  /// Some are large enough to be shrunk while they are decoded.
  void write_photos(int count) {
    for (int i = 0; i < count; ++i) {
      const Picture noise = noise_picture(30 + 9 * i, 130 - 4 * i, i);
      write_file(folder / (i % 2 == 0 ? "a/" : "b/") + std::to_string(i),
                 i % 3 == 0 ? png_contents(noise) : jpeg_contents(noise));
    }
  }

  [[nodiscard]] Splits open(const DatasetOptions& options = {.channels = 1}) const {
    return open_dataset(folder.path(), options);
  }

  static Bytes pixels_of(Loader loader, int batches) {
    Bytes all;
    for (int i = 0; i < batches; ++i) {
      const Bytes part = elements<std::uint8_t>(loader.next().at("images"));
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  }

  ScratchFolder folder;

 private:
  std::uint8_t dots_ = 0;
};

TEST_F(ImageFolders, ClassesAndFilesAreSortedAndHiddenOnesIgnored) {
  write_dots({"Zebra/x.PNG", "ant/10.jpg", "ant/9.jpg", "ant/more/no extension", "train/1.png",
              ".ipynb_checkpoints/1.png", "__MACOSX/ant/1.png", "ant/._9.jpg", "ant/.cache/1.png"});
  write_file(folder / "ant/Thumbs.db", "not an image");
  write_file(folder / "README.txt", "not a class");
  std::filesystem::create_directory_symlink(folder.path(), folder / "ant/loop");
  const Splits splits = open();
  EXPECT_EQ(splits.test, nullptr);
  EXPECT_THAT(splits.train->class_names(), ElementsAre("Zebra", "ant", "train"));
  EXPECT_THAT(column<std::uint8_t>(splits.train, "images"), ElementsAre(1, 2, 3, 4, 5));
  EXPECT_THAT(column<std::int64_t>(splits.train, "labels"), ElementsAre(0, 1, 1, 1, 2));
}

TEST_F(ImageFolders, ValidationLabelsFollowTheNamesWhenAClassIsMissing) {
  write_dots({"train/a/1.png", "train/b/1.png", "train/c/1.png", "val/c/1.png", "test/1.png"});
  EXPECT_THAT(column<std::int64_t>(open().test, "labels"), ElementsAre(2));
  const Splits named = open({.class_names = {"c", "other", "a", "b"}});
  EXPECT_EQ(named.train->classes(), 4);
  EXPECT_THAT(column<std::int64_t>(named.train, "labels"), ElementsAre(2, 3, 0));
  EXPECT_THAT(column<std::int64_t>(named.test, "labels"), ElementsAre(0));
  EXPECT_THAT(refusal([&] { (void)open({.class_names = {"a", "c"}}); }), HasSubstr("class 'b'"));
  write_dots({"val/d/1.png"});
  EXPECT_THAT(refusal([&] { (void)open(); }), HasSubstr("class 'd', not among those of"));
}

TEST_F(ImageFolders, LayoutsThatWouldMislabelAreRefused) {
  write_dots({"train/a/1.png", "train/b/1.png", "val/1.png"});
  EXPECT_THAT(refusal([&] { (void)open(); }), HasSubstr("val' holds no images in folders"));
  write_file(folder / "train/notes/1.txt", "words");
  EXPECT_THAT(refusal([&] { (void)open(); }), HasSubstr("no image in notes"));
  EXPECT_THAT(refusal([&] { (void)open_dataset(folder / "val/1.png"); }), HasSubstr("one image"));
}

TEST_F(ImageFolders, AFolderThatManyLinksLeadToIsReadOnce) {
  write_dots({"data/a/1.png", "data/b/1.png", "level40/1.png"});
  for (int level = 39; level >= 0; --level) {  // There are 2^40 ways down.
    const std::string from =
        level == 0 ? folder / "data/a" : folder / "level" + std::to_string(level);
    std::filesystem::create_directories(from);
    for (const char* link : {"/left", "/right"}) {
      std::filesystem::create_directory_symlink(folder / "level" + std::to_string(level + 1),
                                                from + link);
    }
  }
  EXPECT_EQ(open_dataset(folder / "data").train->rows(), 3);
}

TEST_F(ImageFolders, TheFingerprintFollowsTheFilesAndTheirLabelsAlone) {
  write_dots({"a/1.png", "a/2.png", "b/3.png", "b/4.png"});
  std::set<std::string> seen{open().train->fingerprint()};
  EXPECT_TRUE(seen.contains(open({.image_size = 5, .augment = true}).train->fingerprint()));
  std::filesystem::rename(folder / "a/2.png", folder / "b/2.png");
  EXPECT_TRUE(seen.insert(open().train->fingerprint()).second);
  write_dots({"a/1.png"});
  EXPECT_TRUE(seen.insert(open().train->fingerprint()).second);
}

TEST_F(ImageFolders, AugmentedBatchesFollowTheSeedAndNotTheWorkers) {
  write_photos(12);
  const auto photos = open({.image_size = 10, .augment = true}).train;
  const Bytes alone = pixels_of(Loader(photos, {.batch = 5, .seed = 1}), 5);
  for (const int workers : {2, 3, 7}) {
    const LoaderOptions options{.batch = 5, .seed = 1, .workers = workers, .prefetch = workers};
    EXPECT_EQ(pixels_of(Loader(photos, options), 5), alone) << workers;
  }
  const auto in_order = [&](std::uint64_t seed, std::int64_t epoch) {
    Loader loader(photos, {.batch = 12, .shuffle = false, .seed = seed});
    loader.seek({epoch, 0});
    return pixels_of(std::move(loader), 1);
  };
  const Bytes plain = column<std::uint8_t>(open({.image_size = 10}).train, "images");
  EXPECT_EQ((std::set{in_order(1, 0), in_order(1, 1), in_order(2, 0), plain}).size(), 4);
  EXPECT_EQ(column<std::uint8_t>(photos, "images"), plain);
}

TEST_F(ImageFolders, HalfTheCropsAreMirroredUnlessThatIsTurnedOff) {
  Picture ramp{200, 256, 1};
  for (int i = 0; i < 200 * 256; ++i) {
    ramp.pixels.push_back(i % 256);
  }
  write_file(folder / "a/ramp.jpg", jpeg_contents(ramp));
  for (const bool flip : {true, false}) {
    const auto photos = open({.image_size = Size2d(1, 2),
                              .channels = 1,
                              .augment = true,
                              .flip = flip,
                              .class_names = {"a"}})
                            .train;
    const Bytes pairs = pixels_of(Loader(photos, {.batch = 1}), 200);
    int falling = 0;
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      falling += pairs[i] > pairs[i + 1] ? 1 : 0;
    }
    EXPECT_NEAR(falling, flip ? 100 : 0, flip ? 25 : 0);
  }
}

TEST_F(ImageFolders, AnUnreadableImageIsNamedAndCanBeSkipped) {
  write_dots({"a/1.png", "a/2.png", "b/3.png", "b/4.png"});
  write_file(folder / "a/2.png", "<html>404</html>");
  const auto dots = open().train;
  EXPECT_THAT(refusal([&] { Loader(dots, {.batch = 4}).next(); }), HasSubstr(folder / "a/2.png"));

  std::vector<std::string> warnings;
  LoaderOptions options{.batch = 4,
                        .skip_unreadable = true,
                        .on_warning = [&](const std::string& text) { warnings.push_back(text); }};
  const Bytes trained = pixels_of(Loader(dots, options), 10);
  EXPECT_EQ(trained.size(), 40);
  EXPECT_THAT(std::set(trained.begin(), trained.end()), ElementsAre(1, 3, 4));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(folder / "a/2.png")));
  options.workers = 3;
  EXPECT_EQ(pixels_of(Loader(dots, options), 10), trained);

  options.purpose = Purpose::evaluate;
  Loader scored(dots, options);
  const Batch& batch = scored.next();
  EXPECT_THAT(elements<std::uint8_t>(batch.at("images")), ElementsAre(1, 3, 4));
  EXPECT_THAT(elements<std::int64_t>(batch.at("labels")), ElementsAre(0, 1, 1));

  std::filesystem::remove_all(folder.path());
  for (const Purpose purpose : {Purpose::train, Purpose::evaluate}) {
    options.purpose = purpose;
    EXPECT_THAT(refusal([&] { Loader(dots, options).next(); }),
                AllOf(HasSubstr("could be read"), HasSubstr("No such file")));
  }
}

TEST_F(ImageFolders, MemoryDoesNotFollowTheImagesBytes) {
  constexpr int kImages = 100;
  const std::string file = png_contents(noise_picture(400, 400, 1));
  write_file(folder / "a/0.png", file);
  for (int i = 1; i < kImages; ++i) {
    std::filesystem::create_symlink("0.png", folder / "a/" + std::to_string(i) + ".png");
  }
  const auto heap = [] {
    const struct mallinfo2 use = mallinfo2();
    return static_cast<std::int64_t>(use.uordblks + use.hblkhd);
  };
  const std::int64_t before = heap();
  Loader loader(open({.image_size = 8, .augment = true, .class_names = {"a"}}).train,
                {.batch = 5, .workers = 2});
  for (int i = 0; i < kImages / 5; ++i) {
    loader.next();
    // Each worker holds one file, its pixels in 8 bytes each, and their crop: under 5 files' worth.
    ASSERT_LT(heap() - before, 12 * std::ssize(file));
  }
}

}  // namespace
}  // namespace millrace::test
