#pragma once

#include <algorithm>

#include <millrace/data.hpp>

namespace millrace::core {

/// What must be read of a data set to give a shard's fields.
enum class Need : std::uint8_t { nothing, labels, rows };

inline Need need_of(const Dataset& data, const Shard& shard) {
  Need need = shard.fields ? Need::nothing : Need::rows;
  for (const Field& field : data.fields()) {
    if (shard.fields && std::ranges::count(*shard.fields, field.name) > 0) {
      const bool known = field.name == "labels" && field.dtype == DType::int64 &&
                         field.shape.empty() && data.rows() > 0 && data.label(0);
      need = std::max(need, known ? Need::labels : Need::rows);
    }
  }
  return need;
}

}  // namespace millrace::core
