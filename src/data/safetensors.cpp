#include <millrace/safetensors.hpp>

#include <algorithm>

#include "data/safetensors_header.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace millrace {

Safetensors data::read_known_tensors(const std::string& path, std::vector<std::string>& left_out) {
  const support::InputFile file(path);
  data::SafetensorsHeader header = data::read_header(file);
  Safetensors contents{.metadata = std::move(header.metadata)};
  for (const data::StoredTensor& stored : header.tensors) {
    if (!stored.foreign_type.empty()) {
      left_out.push_back(fmt::format("'{}' as {}", stored.name, stored.foreign_type));
      continue;
    }
    Tensor tensor(stored.dtype, stored.shape);
    file.read(stored.offset, tensor.bytes());
    contents.tensors.emplace(stored.name, std::move(tensor));
  }
  return contents;
}

Safetensors read_safetensors(const std::string& path) {
  std::vector<std::string> foreign;
  Safetensors contents = data::read_known_tensors(path, foreign);
  if (!foreign.empty()) {
    support::fail<DataError>("'{}' stores {}; convert that to F32, BF16, F16, F64, U8, I32 or I64",
                             path, support::join(foreign, 3));
  }
  return contents;
}

void write_safetensors(const std::string& path, const Safetensors& contents) {
  data::SafetensorsHeader header{.metadata = contents.metadata};
  for (const auto& [name, tensor] : contents.tensors) {
    header.tensors.push_back({name, tensor.dtype(), tensor.shape()});
  }
  // With the widest types first, every tensor is aligned for readers that map the file.
  std::stable_sort(header.tensors.begin(), header.tensors.end(), [](const auto& a, const auto& b) {
    return size_of(a.dtype) > size_of(b.dtype);
  });
  const std::string encoded = data::encode_header(header);

  support::Replacement file(path);
  file.append(std::as_bytes(std::span(encoded)));
  for (const data::StoredTensor& stored : header.tensors) {
    file.append(contents.tensors.at(stored.name).bytes());
  }
  file.commit();
}

void require_writable(const std::string& path) {
  const support::Replacement probe(path);
}

}  // namespace millrace
