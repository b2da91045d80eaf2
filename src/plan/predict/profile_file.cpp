#include <cmath>

#include <nlohmann/json.hpp>

#include "plan/predict/profile.hpp"
#include "support/file.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using Json = nlohmann::json;
using planning::DeviceProfile;

constexpr const char* kProfileFormat = "millrace-profile";
constexpr int kProfileVersion = 1;
constexpr std::int64_t kMostProfileBytes = 64 << 20;

constexpr std::array<std::pair<const char*, Link DeviceProfile::*>, 5> kLinkFields{
    {{"upload", &DeviceProfile::upload},
     {"download", &DeviceProfile::download},
     {"forward", &DeviceProfile::forward},
     {"backward", &DeviceProfile::backward},
     {"local", &DeviceProfile::local}}};

Json link_json(const Link& link) {
  return {{"latency", link.latency}, {"bandwidth", link.bandwidth}};
}

Json device_json(const DeviceProfile& device) {
  Json json{{"description", device.description},
            {"memory_bandwidth", device.memory_bandwidth},
            {"update_bandwidth", device.update_bandwidth},
            {"launch_seconds", device.launch},
            {"plannable_bytes", device.plannable_bytes}};
  for (const auto& [name, field] : kLinkFields) {
    json["links"][name] = link_json(device.*field);
  }
  for (const auto& [rows, seconds] : device.layers) {
    json["passes"].push_back({{"rows", rows}, {"seconds", seconds}});
  }
  return json;
}

double number_in(const Json& json, const char* what, double least) {
  const auto value = json.get<double>();
  if (value < least || value > 1e18) {
    support::fail<DataError>("{} is {}", what, value);
  }
  return value;
}

Link link_from(const Json& json) {
  return {number_in(json.at("latency"), "a latency", 0),
          number_in(json.at("bandwidth"), "a bandwidth", 1)};
}

DeviceProfile device_from(const Json& json, std::size_t layers) {
  DeviceProfile device{.description = json.at("description").get<std::string>(),
                       .memory_bandwidth = number_in(json.at("memory_bandwidth"), "a bandwidth", 1),
                       .update_bandwidth = number_in(json.at("update_bandwidth"), "a bandwidth", 1),
                       .launch = number_in(json.at("launch_seconds"), "a time", 0)};
  device.plannable_bytes = static_cast<std::int64_t>(
      json.contains("plannable_bytes") ? number_in(json.at("plannable_bytes"), "a size", 0) : 0);
  for (const auto& [name, field] : kLinkFields) {
    device.*field = link_from(json.at("links").at(name));
  }
  for (const Json& size : json.at("passes")) {
    const auto rows = static_cast<std::int64_t>(number_in(size.at("rows"), "a number of rows", 1));
    std::vector<planning::PassSeconds>& seconds = device.layers[rows];
    for (const Json& layer : size.at("seconds")) {
      seconds.push_back({number_in(layer.at(0), "a time", 0), number_in(layer.at(1), "a time", 0),
                         number_in(layer.at(2), "a time", 0)});
    }
    if (seconds.size() != layers) {
      support::fail<DataError>("it has {} times for {} layers", seconds.size(), layers);
    }
  }
  if (device.layers.empty()) {
    support::fail<DataError>("a device has no times");
  }
  return device;
}

planning::ProfileData profile_from(const Json& json) {
  if (!json.is_object() || json.value("format", "") != kProfileFormat) {
    support::fail<DataError>("its format is not '{}'", kProfileFormat);
  }
  if (json.at("version") != kProfileVersion) {
    support::fail<DataError>("it has version {} and this release reads {}, so use a newer Millrace",
                             json.at("version").dump(), kProfileVersion);
  }
  planning::ProfileData data{.source = json.at("source").get<std::string>(),
                             .layers = json.at("layers").get<std::vector<std::string>>()};
  constexpr std::array kAll{Precision::fp32, Precision::tf32, Precision::bf16};
  const auto* precision = std::find_if(kAll.begin(), kAll.end(), [&](Precision one) {
    return json.at("precision") == to_string(one);
  });
  for (const Json& device : json.at("devices")) {
    data.devices.push_back(device_from(device, data.layers.size()));
  }
  if (precision == kAll.end() || data.devices.empty()) {
    support::fail<DataError>("its precision is unknown, or it has no devices");
  }
  data.precision = *precision;
  if (json.contains("uncertainty")) {
    data.uncertainty = number_in(json.at("uncertainty"), "the uncertainty", 1);
  }
  return data;
}

}  // namespace

Profile Profile::load(const std::string& path) {
  const support::InputFile file(path);
  std::string cause = fmt::format("it is larger than {}", support::format_bytes(kMostProfileBytes));
  try {
    if (file.size() <= kMostProfileBytes) {
      const auto data = std::make_shared<planning::ProfileData>();
      support::read_json(file.head(file.size()),
                         [&](const Json& json) { *data = profile_from(json); });
      return Profile(data);
    }
  } catch (const DataError& error) {
    cause = error.what();
  }
  support::fail<DataError>("'{}' is not a usable profile: {}; measure and save the profile again",
                           path, cause);
}

void Profile::save(const std::string& path) const {
  if (data_->roofline) {
    support::fail("only a measured profile can be saved; name the GPU again for another estimate");
  }
  Json json{{"format", kProfileFormat},          {"version", kProfileVersion},
            {"source", data_->source},           {"precision", to_string(data_->precision)},
            {"uncertainty", data_->uncertainty}, {"layers", data_->layers}};
  for (const DeviceProfile& device : data_->devices) {
    json["devices"].push_back(device_json(device));
  }
  const std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  support::replace_file(path, text);
}

}  // namespace millrace
