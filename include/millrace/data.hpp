#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <millrace/device.hpp>
#include <millrace/error.hpp>
#include <millrace/model.hpp>
#include <millrace/tensor.hpp>

namespace millrace {

namespace data {
class Prefetcher;
}

enum class Purpose : std::uint8_t { train, evaluate };

/// Which row a Loader wants, and what for.
struct RowRequest {
  std::int64_t row = 0;
  Purpose purpose = Purpose::evaluate;
  /// Follows from the seed, the epoch and the row alone. Seed random augmentation with it.
  std::uint64_t random_key = 0;
};

/// Rows that can be read in any order. Derive from it to train on data of your own.
class Dataset {
 public:
  virtual ~Dataset() = default;

  [[nodiscard]] virtual std::int64_t rows() const = 0;
  [[nodiscard]] virtual std::vector<Field> fields() const = 0;
  /// Writes one row, field `i` to `destinations[i]`. Several threads call it at once, and what it
  /// throws reaches the Loader's caller. A row that is damaged throws DataError, which a Loader
  /// can be told to skip.
  virtual void read(const RowRequest& request,
                    std::span<const std::span<std::byte>> destinations) const = 0;

  /// All labels are below this number. 0 if there are none.
  [[nodiscard]] virtual std::int64_t classes() const { return 0; }
  /// One for each class, or none.
  [[nodiscard]] virtual std::vector<std::string> class_names() const { return {}; }
  /// A row's label, if that is known without reading the row. It is what `read` gives for "labels".
  [[nodiscard]] virtual std::optional<std::int64_t> label(std::int64_t /*row*/) const { return {}; }
  /// The file that a row is read from, if it has one of its own.
  [[nodiscard]] virtual std::string file_of(std::int64_t /*row*/) const { return {}; }
  /// Short text that tells this data from other data, so that resumed runs and the processes of a
  /// job notice a difference. By default a digest of all the labels and of some rows.
  [[nodiscard]] virtual std::string fingerprint() const;
  /// The type and the normalisation that suit a model's input "images".
  [[nodiscard]] virtual InputOptions input_options() const { return {}; }
};

struct Splits {
  std::shared_ptr<const Dataset> train{};
  std::shared_ptr<const Dataset> test{};  ///< Null if there is none.
  /// What DatasetOptions::crop_fraction came to. None for images that are never resized.
  std::optional<double> crop_fraction{};
};

/// Both are antialiased, and give Pillow's bytes.
enum class Interpolation : std::uint8_t { bilinear, bicubic };

struct DatasetOptions {
  /// What images are resized to, except a safetensors file's. By default photos become 224 x 224,
  /// and images that share one small size keep it.
  std::optional<Size2d> image_size{};
  /// Of a folder of images: 3 (the default) for RGB, or 1 for grey. Other formats keep their own,
  /// but repeat a single channel if 3 are asked for.
  std::optional<std::int64_t> channels{};
  /// Rows that are read for training get a random crop: resized for photos, else padded.
  bool augment = false;
  bool flip = true;  ///< Whether `augment` also mirrors half of them.
  /// Other rows are resized until they cover `image_size / crop_fraction`, and their centre is
  /// taken. By default 0.875 for photos, else 1.
  std::optional<double> crop_fraction{};
  Interpolation interpolation = Interpolation::bilinear;
  /// Label `i` is given to the class named `class_names[i]`, and a class that is not listed is
  /// refused. Empty for the data's own order. Data whose classes have no names ignores it.
  std::vector<std::string> class_names{};
  /// Of a folder of images: uint8, or float32 from 0 to 1. By default float32 if a sample of the
  /// images has one with more than 8 bits in a channel.
  std::optional<DType> dtype{};
  /// Takes the path for one image, or for a folder whose images lie at any depth. They become
  /// Splits::train, which has no "labels" and is not augmented.
  bool unlabelled = false;
};

/// Opens a folder of images by class, of CIFAR's binary files or of IDX files, or a safetensors
/// file. The fields are "images", {height, width, channels}, and "labels". Throws DataError now if
/// the layout is ambiguous, or a file is damaged or does not fit the others; an image file is
/// checked only when its row is read.
[[nodiscard]] Splits open_dataset(const std::string& path, const DatasetOptions& options = {});

struct SyntheticOptions {
  std::int64_t rows = 1024;
  Size2d image_size = 224;
  std::int64_t channels = 3;
  std::int64_t classes = 1000;
  std::uint64_t seed = 0;
  Shape label_shape{};  ///< {height, width} repeats a row's label for each pixel of an output.
};

/// uint8 "images", each the pattern of its class plus noise, and their "labels". Stores no rows.
[[nodiscard]] std::shared_ptr<const Dataset> synthetic_dataset(const SyntheticOptions& options);

/// A run of each batch's rows, and some of their fields.
struct Shard {
  std::int64_t first = 0;
  std::int64_t rows = 0;  ///< 0 means all from `first`.
  /// The fields that are needed; by default all. A Loader reads no row if there are none, or if
  /// there is only "labels", Dataset::label knows those and unreadable rows are not skipped.
  std::optional<std::vector<std::string>> fields{};
};

struct LoaderOptions {
  std::int64_t batch = 32;
  /// Training drops the rows that do not fill an epoch's last batch. Evaluation gives every row
  /// once and in order, so its last batch may be smaller.
  Purpose purpose = Purpose::train;
  bool shuffle = true;  ///< Gives each epoch of training an order of its own.
  std::uint64_t seed = 0;
  /// Threads that read rows. Their number never changes the batches. 0 takes the spare cores of
  /// `devices`, or 1 if those are not given.
  int workers = 0;
  int prefetch = 2;  ///< Batches that are read ahead, also into the next epoch.
  /// Reads and gives only these rows of each batch. Positions count whole batches.
  Shard shard{};
  /// With devices, batches lie in memory that is pinned for them, and a Trainer uploads from it.
  std::optional<Devices> devices{};
  /// What happens to a row that throws DataError: training takes another in its place, chosen by
  /// the seed, and evaluation leaves it out of its batch.
  bool skip_unreadable = false;
  WarningHandler on_warning{};  ///< Hears once of each skipped row, when its batch is given out.
};

/// Where the next batch starts.
struct LoaderPosition {
  std::int64_t epoch = 0;  ///< Counted from 0.
  std::int64_t row = 0;    ///< The rows of this epoch that were given out.

  friend bool operator==(const LoaderPosition&, const LoaderPosition&) = default;
};

/// Reads batches ahead on threads that live as long as it does. A batch is valid until the next is
/// asked for; a copy of it, or of a view's `owner`, keeps its memory for as long as the copy lives.
/// One thread at a time may use the loader.
class Loader {
 public:
  class Iterator {
   public:
    explicit Iterator(Loader& loader);
    const Batch& operator*() const { return *batch_; }
    Iterator& operator++();
    bool operator==(std::default_sentinel_t /*end*/) const { return batch_ == nullptr; }

   private:
    Loader* loader_;
    const Batch* batch_ = nullptr;
  };

  /// Throws DataError if the rows do not make one batch.
  explicit Loader(std::shared_ptr<const Dataset> dataset, const LoaderOptions& options = {});
  Loader(Loader&& other) noexcept;
  Loader& operator=(Loader&& other) noexcept;
  ~Loader();

  /// Waits for the next batch, running on over epochs. If one of its rows cannot be read, throws
  /// what the data set threw, and the position moves past that batch. A batch of an evaluation
  /// has no rows if all were skipped.
  const Batch& next();
  /// Whether `next` would return without waiting.
  [[nodiscard]] bool ready() const;
  /// A range-for gives the rest of the current epoch, without batches that have no rows.
  Iterator begin() { return Iterator(*this); }
  static std::default_sentinel_t end() { return {}; }

  [[nodiscard]] std::int64_t batches_per_epoch() const;
  /// The rows that each epoch leaves out.
  [[nodiscard]] std::int64_t dropped_rows() const;

  [[nodiscard]] LoaderPosition position() const;
  /// Continues from a position, which may come from a loader with another batch size.
  void seek(const LoaderPosition& position);

 private:
  std::unique_ptr<data::Prefetcher> prefetcher_;
};

}  // namespace millrace
