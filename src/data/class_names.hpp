#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <millrace/error.hpp>

namespace millrace::data {

/// The data has a class that is not among the known ones.
class UnknownClass : public DataError {
 public:
  using DataError::DataError;
};

/// Throws DataError unless the names are distinct and are text that weights can store. `source`
/// says where they are from.
void check_class_names(const std::vector<std::string>& names, const std::string& source);

/// The place of each of `names`, the classes of `path`, among `known`. Throws a DataError that
/// names those that have none. `known_as` says what the known ones are.
std::vector<std::int64_t> labels_of(const std::vector<std::string>& names, const std::string& path,
                                    const std::vector<std::string>& known,
                                    const std::string& known_as);

/// What to pass as `known_as` when the known names are DatasetOptions::class_names.
inline constexpr const char* kModelClasses = "the model's classes";

}  // namespace millrace::data
