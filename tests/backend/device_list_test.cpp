#include "backend/device_list.hpp"

#include <fstream>
#include <random>
#include <set>

#include <gmock/gmock.h>

#include "support/support.hpp"

namespace millrace::backend {
namespace {

using testing::ElementsAre;

TEST(DeviceList, IgnoresSpacesAndCase) {
  const DeviceList list = parse_device_list(" CUDA:1 , cuda,Cuda : 12\t");
  EXPECT_EQ(list.kind, DeviceKind::cuda);
  EXPECT_THAT(list.ordinals, ElementsAre(1, 0, 12));
}

TEST(DeviceList, RefusalsNameTheCauseAndTheRemedy) {
  EXPECT_ERROR(open_devices(" "), InvalidArgument, "empty", "cuda:0,cuda:1");
  EXPECT_ERROR(open_devices("cpu:0,"), InvalidArgument, "empty entry", "comma");
  EXPECT_ERROR(open_devices("cpu:0,gpu:1"), InvalidArgument, "unknown device 'gpu:1'", "cuda:N");
  EXPECT_ERROR(open_devices("0,1"), InvalidArgument, "unknown device '0'");
  EXPECT_ERROR(open_devices("cpu:0,cuda:0"), InvalidArgument, "mixes", "one kind");
  for (const char* entry : {"cpu:", "cpu:-1", "cpu:1x", "cpu:0 cpu:1", "cpu:99999999999"}) {
    EXPECT_ERROR(open_devices(entry), InvalidArgument, entry, "needs a number");
  }
  EXPECT_ERROR(open_devices("cuda:4000"), InvalidArgument, "cuda:4000");
}

TEST(DeviceList, OpensEntriesInOrder) {
  const Devices devices = open_devices("cpu:1, CPU,cpu:1", {.threads = 2});
  ASSERT_EQ(devices.size(), 3);
  EXPECT_EQ(devices.info(0).name, "cpu:1");
  EXPECT_EQ(devices.info(1).name, "cpu:0");
  EXPECT_EQ(devices.info(1).threads, 2);
  EXPECT_EQ(devices.slice(2, 1).entries()[0], devices.entries()[0]);
  EXPECT_ERROR(devices.slice(2, 2), InvalidArgument, "open more devices");
  EXPECT_ERROR(devices.info(3), InvalidArgument);
}

TEST(DeviceList, TheCpuIsListedLastAndTheDefaultOpens) {
  EXPECT_EQ(list_devices().back().name, "cpu:0");
  EXPECT_EQ(open_devices(default_devices(3)).size(), 3);
}

TEST(DefaultDevices, AreTheCpuWithoutAGpu) {
  EXPECT_EQ(choose_devices({}, 0, {}), "cpu:0");
  EXPECT_EQ(choose_devices({}, 3, {}), "cpu:0,cpu:1,cpu:2");
  EXPECT_ERROR(choose_devices({}, -1, {}), InvalidArgument, "-1 devices");
}

TEST(DefaultDevices, ProcessesTakeDistinctGpusWhateverEachSees) {
  using Lists = std::vector<std::vector<std::string>>;
  const std::vector<std::string> five{"a", "b", "c", "d", "e"};
  EXPECT_EQ(assign_gpus({five, five}), (Lists{{"a", "b"}, {"c", "d"}}));
  EXPECT_EQ(assign_gpus({{"a"}, {"b"}, {}}), (Lists{{"a"}, {"b"}, {}}));
  EXPECT_EQ(assign_gpus({{"a", "b"}, {"b", "a"}}), (Lists{{"a"}, {"b"}}));
  EXPECT_EQ(assign_gpus({{"a", "b"}, {"a"}}), (Lists{{"b"}, {"a"}}));
  EXPECT_EQ(assign_gpus({{"a"}, {"a"}, five}), (Lists{{}, {}, {}}));

  // By Hall's theorem, each can have as many as the most crowded set of processes allows.
  const std::vector<std::string> seven{"a", "b", "c", "d", "e", "f", "g"};
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    Lists seen(3);
    for (auto& list : seen) {
      std::ranges::sample(seven, std::back_inserter(list), 1 + random() % 7, random);
    }
    std::size_t most = 7;
    for (unsigned members = 1; members < 8; ++members) {
      std::set<std::string> reach;
      for (std::size_t process = 0; process < 3; ++process) {
        if ((members >> process & 1U) != 0) {
          reach.insert(seen[process].begin(), seen[process].end());
        }
      }
      most = std::min(most, reach.size() / std::popcount(members));
    }
    std::set<std::string> all;
    const Lists taken = assign_gpus(seen);
    for (std::size_t process = 0; process < 3; ++process) {
      EXPECT_THAT(taken[process],
                  testing::AllOf(testing::SizeIs(most), testing::IsSubsetOf(seen[process])));
      all.insert(taken[process].begin(), taken[process].end());
    }
    EXPECT_EQ(all.size(), 3 * most);
  }
}

TEST(DefaultDevices, AProcessNamesItsGpusByItsOwnOrdinals) {
  const std::vector<DeviceInfo> gpus{{.name = "cuda:0", .uuid = "b"},
                                     {.name = "cuda:1", .problem = "too old"},
                                     {.name = "cuda:2", .uuid = "a"}};
  EXPECT_EQ(choose_devices(own_gpus(gpus, {.gpus = {"a"}}), 0, {}), "cuda:2");
  EXPECT_EQ(choose_devices(own_gpus({}, {}), 0, {}), "cpu:0");
  EXPECT_ERROR(own_gpus(gpus, {.host = {0, 3}}), InvalidArgument, "3 processes", "2 usable GPUs");
}

TEST(DefaultDevices, NeighboursShareAGpuWhenThereAreTooFew) {
  const std::vector<DeviceInfo> gpus{{.name = "cuda:0"}, {.name = "cuda:1"}, {.name = "cuda:2"}};
  EXPECT_EQ(choose_devices(gpus, 0, {}), "cuda:0,cuda:1,cuda:2");
  EXPECT_EQ(choose_devices(gpus, 2, {}), "cuda:0,cuda:1");
  EXPECT_EQ(choose_devices(gpus, 5, {}), "cuda:0,cuda:0,cuda:1,cuda:1,cuda:2");
}

TEST(DefaultDevices, AnUnusableGpuIsSkippedAndNamedWithTheCause) {
  const DeviceInfo old{.name = "cuda:0", .description = "V100", .problem = "too old"};
  std::vector<std::string> warnings;
  EXPECT_EQ(choose_devices({old, {.name = "cuda:1"}}, 0,
                           [&](const std::string& text) { warnings.push_back(text); }),
            "cuda:1");
  EXPECT_THAT(warnings, ElementsAre("cuda:0 (V100) is not used: too old"));
  EXPECT_EQ(choose_devices({old}, 0, {}), "cpu:0");
}

TEST(DriverGpus, AreNamedInBusOrder) {
  const test::TemporaryFolder folder;
  std::filesystem::create_directory(folder.file("0000:81:00.0"));
  std::filesystem::create_directory(folder.file("0000:01:00.0"));
  std::ofstream(folder.file("0000:01:00.0/information")) << "Model: \t\t NVIDIA H100\nIRQ: 7\n";
  const std::vector<DeviceInfo> gpus = driver_gpus(folder.path(), "not built");
  ASSERT_EQ(gpus.size(), 2U);
  EXPECT_EQ(gpus[0].description, "NVIDIA H100");
  EXPECT_EQ(gpus[1].name, "cuda:1");
  EXPECT_EQ(gpus[1].problem, "not built");
  EXPECT_TRUE(driver_gpus(folder.file("absent"), "not built").empty());
}

}  // namespace
}  // namespace millrace::backend
