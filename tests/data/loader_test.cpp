#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include <gmock/gmock.h>

#include <millrace/data.hpp>

#include "data/checks.hpp"
#include "data/order.hpp"

namespace millrace::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Numbers = std::vector<std::int64_t>;

/// Each row holds its number and its random key. Rows from `first_bad` on cannot be read.
class Numbered : public Dataset {
 public:
  explicit Numbered(std::int64_t rows, std::int64_t first_bad = INT64_MAX)
      : rows_(rows), first_bad_(first_bad) {}

  [[nodiscard]] std::int64_t rows() const override { return rows_; }
  [[nodiscard]] std::vector<Field> fields() const override {
    return {{"row", DType::int64, {}}, {"key", DType::int64, {}}};
  }
  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    if (request.row >= first_bad_) {
      throw DataError("bad row " + std::to_string(request.row));
    }
    std::memcpy(destinations[0].data(), &request.row, 8);
    std::memcpy(destinations[1].data(), &request.random_key, 8);
    ++reads_;
    reads_.notify_all();
  }

  void await_reads(int count) const {
    for (int seen = reads_; seen < count; seen = reads_) {
      reads_.wait(seen);
    }
  }

 private:
  std::int64_t rows_;
  std::int64_t first_bad_;
  mutable std::atomic<int> reads_ = 0;
};

Loader numbered(std::int64_t rows, const LoaderOptions& options) {
  return Loader(std::make_shared<Numbered>(rows), options);
}

Numbers next_of(Loader& loader, const char* field = "row") {
  return elements<std::int64_t>(loader.next().at(field));
}

Numbers epoch_of(Loader& loader, const char* field = "row") {
  Numbers all;
  for (const Batch& batch : loader) {
    const Numbers part = elements<std::int64_t>(batch.at(field));
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

Numbers first_numbers(std::int64_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

TEST(Loader, EachEpochIsANewPermutationThatFollowsTheSeed) {
  Loader loader = numbered(60, {.batch = 6, .seed = 1});
  Loader same = numbered(60, {.batch = 20, .seed = 1});
  Loader other = numbered(60, {.batch = 6, .seed = 2});
  std::set<Numbers> orders{first_numbers(60)};
  for (int epoch = 0; epoch < 3; ++epoch) {
    Numbers order = epoch_of(loader);
    EXPECT_EQ(order, epoch_of(same));
    EXPECT_TRUE(orders.insert(order).second);
    EXPECT_TRUE(orders.insert(epoch_of(other)).second);
    std::sort(order.begin(), order.end());
    EXPECT_EQ(order, first_numbers(60));
  }
}

TEST(Loader, TrainingDropsAndReportsLeftovers) {
  Loader loader = numbered(65, {.batch = 64, .shuffle = false});
  EXPECT_EQ(loader.batches_per_epoch(), 1);
  EXPECT_EQ(loader.dropped_rows(), 1);
  EXPECT_EQ(epoch_of(loader), first_numbers(64));
  EXPECT_EQ(loader.position(), (LoaderPosition{1, 0}));
}

TEST(Loader, EvaluationGivesEveryRowOnceAndInOrder) {
  for (const std::int64_t rows : {1, 7, 8, 9, 17}) {
    Loader loader = numbered(rows, {.batch = 8, .purpose = Purpose::evaluate, .workers = 3});
    EXPECT_EQ(loader.batches_per_epoch(), (rows + 7) / 8);
    EXPECT_EQ(loader.dropped_rows(), 0);
    EXPECT_EQ(epoch_of(loader), first_numbers(rows));
    EXPECT_EQ(epoch_of(loader), first_numbers(rows));
  }
}

TEST(Loader, RefusesWhatMakesNoBatch) {
  EXPECT_THAT(refusal([] { numbered(63, {.batch = 64}); }),
              HasSubstr("63 rows, fewer than one batch of 64; use a batch of at most 63"));
  EXPECT_THROW(numbered(0, {.purpose = Purpose::evaluate}), DataError);
  EXPECT_THROW(numbered(64, {.batch = 0}), InvalidArgument);
  EXPECT_THROW(numbered(64, {.workers = -1}), InvalidArgument);
  EXPECT_THROW(numbered(64, {.prefetch = 0}), InvalidArgument);
  EXPECT_THROW(Loader(nullptr), InvalidArgument);
  EXPECT_THROW(numbered(64, {}).seek({0, 65}), InvalidArgument);
}

TEST(Loader, NeitherWorkersNorSeekingChangeTheBatches) {
  std::mt19937 random(3);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 30; ++trial) {
    const int rows = up_to(40);
    LoaderOptions options{.batch = up_to(rows), .seed = random()};
    Loader plain = numbered(rows, options);
    options.workers = up_to(6);
    options.prefetch = up_to(4);
    Loader busy = numbered(rows, options);
    Loader resumed = numbered(rows, options);
    for (int step = 0; step < 10; ++step) {
      resumed.seek(plain.position());
      const Numbers keys = next_of(plain, "key");
      EXPECT_EQ(next_of(busy, "key"), keys);
      EXPECT_EQ(next_of(resumed, "key"), keys);
      resumed.next();
    }
  }
}

TEST(Loader, APositionCarriesOverToAnotherBatchSize) {
  Loader loader = numbered(10, {.batch = 3, .shuffle = false});
  loader.seek({2, 4});
  EXPECT_THAT(epoch_of(loader), ElementsAre(4, 5, 6, 7, 8, 9));
  loader.seek({2, 8});
  EXPECT_EQ(loader.position(), (LoaderPosition{3, 0}));
}

TEST(Loader, ARowsKeyFollowsItsEpochAndNotItsPlace) {
  Loader ordered = numbered(8, {.batch = 8, .shuffle = false});
  Loader shuffled = numbered(8, {.batch = 8});
  const Numbers keys = next_of(ordered, "key");
  const Batch& batch = shuffled.next();
  for (int i = 0; i < 8; ++i) {
    EXPECT_EQ(elements<std::int64_t>(batch.at("key"))[i],
              keys[elements<std::int64_t>(batch.at("row"))[i]]);
  }
  std::set<std::int64_t> distinct(keys.begin(), keys.end());
  for (const std::int64_t key : next_of(ordered, "key")) {
    distinct.insert(key);
  }
  EXPECT_EQ(distinct.size(), 16);
}

TEST(Loader, ReadsIntoLaterEpochsWithoutTouchingTheBatchInUse) {
  const auto dataset = std::make_shared<Numbered>(16);
  Loader loader(dataset, {.batch = 16, .workers = 2, .prefetch = 2});
  const Batch& batch = loader.next();
  dataset->await_reads(3 * 16);
  Loader reference = numbered(16, {.batch = 16});
  EXPECT_EQ(elements<std::int64_t>(batch.at("row")), next_of(reference));
}

TEST(Loader, AnEpochsFirstBatchesAreReadBeforeItBeginsAndByTheSameThreads) {
  struct Watched : Numbered {
    using Numbered::Numbered;
    void read(const RowRequest& request,
              std::span<const std::span<std::byte>> destinations) const override {
      thread_local bool counted = false;
      threads += std::exchange(counted, true) ? 0 : 1;
      if (closed) {
        throw DataError("read too late");
      }
      Numbered::read(request, destinations);
    }
    mutable std::atomic<int> threads = 0;
    std::atomic<bool> closed = false;
  };
  const auto dataset = std::make_shared<Watched>(12);
  Loader loader(dataset, {.batch = 4, .workers = 2, .prefetch = 2});
  Loader reference = numbered(12, {.batch = 4});
  for (int epoch = 0; epoch < 5; ++epoch) {
    EXPECT_EQ(epoch_of(loader), epoch_of(reference));
  }
  dataset->await_reads(5 * 12 + 2 * 4);
  dataset->closed = true;
  EXPECT_EQ(next_of(loader), next_of(reference));
  EXPECT_EQ(next_of(loader), next_of(reference));
  EXPECT_EQ(refusal([&] { loader.next(); }), "read too late");
  EXPECT_LE(dataset->threads, 2);
}

TEST(Loader, ThrowsTheFirstBadRowsErrorAtItsBatchAndGoesOn) {
  Loader loader(std::make_shared<Numbered>(8, 5), {.batch = 4, .shuffle = false, .workers = 4});
  EXPECT_THAT(next_of(loader), ElementsAre(0, 1, 2, 3));
  EXPECT_EQ(refusal([&] { loader.next(); }), "bad row 5");
  EXPECT_THAT(next_of(loader), ElementsAre(0, 1, 2, 3));
}

TEST(Permute, IsABijectionOnBothSidesOfAPowerOfFour) {
  for (const std::int64_t count : {1, 2, 63, 64, 65, 255, 257, 4097}) {
    Numbers image = first_numbers(count);
    for (std::int64_t& index : image) {
      index = data::permute(index, count, count);
    }
    std::sort(image.begin(), image.end());
    EXPECT_EQ(image, first_numbers(count));
  }
}

TEST(Permute, MakesAllOrdersOfFourEquallyLikely) {
  constexpr int kExpected = 200;
  std::map<Numbers, int> counts;
  for (std::uint64_t key = 0; key < 24 * kExpected; ++key) {
    Numbers order = first_numbers(4);
    for (std::int64_t& index : order) {
      index = data::permute(index, 4, key);
    }
    ++counts[order];
  }
  double chi_square = 0;
  for (const auto& [order, count] : counts) {
    chi_square += (count - kExpected) * (count - kExpected) / double{kExpected};
  }
  EXPECT_EQ(counts.size(), 24);
  EXPECT_LT(chi_square, 49.7);  // The 0.999 quantile at 23 degrees of freedom.
}

}  // namespace
}  // namespace millrace::test
