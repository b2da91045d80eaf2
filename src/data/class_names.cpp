#include "data/class_names.hpp"

#include <map>
#include <set>
#include <string_view>

#include <nlohmann/json.hpp>

#include "support/text.hpp"

namespace millrace::data {
namespace {

bool is_storable_text(const std::string& name) {
  try {
    static_cast<void>(nlohmann::json(name).dump());
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
  return name.find('\0') == std::string::npos;
}

}  // namespace

void check_class_names(const std::vector<std::string>& names, const std::string& source) {
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (!is_storable_text(name)) {
      support::fail<DataError>(
          "a class name in {} is not UTF-8, so it could not be stored with the weights; write it "
          "in UTF-8: {}",
          source,
          nlohmann::json(name).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    }
    if (!seen.insert(name).second) {
      support::fail<DataError>("the class '{}' appears twice in {}; give each class its own name",
                               name, source);
    }
  }
}

std::vector<std::int64_t> labels_of(const std::vector<std::string>& names, const std::string& path,
                                    const std::vector<std::string>& known,
                                    const std::string& known_as) {
  std::map<std::string_view, std::int64_t> places;
  for (const std::string& name : known) {
    places.emplace(name, std::ssize(places));
  }
  std::vector<std::int64_t> labels;
  std::vector<std::string> unknown;
  for (const std::string& name : names) {
    if (const auto found = places.find(name); found != places.end()) {
      labels.push_back(found->second);
    } else {
      unknown.push_back("'" + name + "'");
    }
  }
  if (!unknown.empty()) {
    support::fail<UnknownClass>("'{}' has the class{} {}, not among {} ({}); rename or remove {}",
                                path, unknown.size() > 1 ? "es" : "", support::join(unknown, 5),
                                known_as, support::join(known, 5),
                                unknown.size() > 1 ? "them" : "it");
  }
  return labels;
}

}  // namespace millrace::data
