#include "data/safetensors_header.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "support/json.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::int64_t kLengthBytes = 8;
constexpr std::int64_t kMaxHeaderBytes = 16 << 20;
constexpr std::size_t kMaxDimensions = 16;
constexpr const char* kMetadataKey = "__metadata__";

/// In the order of DType.
constexpr std::array<std::string_view, 7> kStoredTypeNames{"F32", "BF16", "F16", "F64",
                                                           "U8",  "I32",  "I64"};

[[noreturn]] void reject_header(const support::InputFile& file, const std::string& cause) {
  support::fail<DataError>("'{}' is damaged: {}; copy or save it again", file.path(), cause);
}

/// Takes the dictionary with the most tensors, at any depth, and averaged weights only if there are
/// no others. It loads no code: of the classes that `weights_only` refuses, it allows only the one
/// in which training scripts keep their flags.
constexpr const char* kConverter =
    "import argparse, sys, torch, safetensors.torch as s; "
    "torch.serialization.add_safe_globals([argparse.Namespace]); "
    "f = lambda d: max([{k: v for k, v in d.items() if torch.is_tensor(v)}] + "
    "[f(d[k]) for k in sorted(d, key=lambda k: 'ema' in str(k)) if isinstance(d[k], dict)], "
    "key=len); "
    "d = f(torch.load(sys.argv[1], 'cpu', weights_only=True)); "
    "s.save_file({k: v.contiguous().clone() for k, v in d.items()}, sys.argv[2])";

[[noreturn]] void reject_other_format(const support::InputFile& file) {
  const std::string head = file.head(32);
  const bool pickle = head.size() > 1 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5;
  if (pickle || head.starts_with("PK\x03\x04")) {
    support::fail<DataError>(
        "'{0}' is a zip or pickle file, as torch.save writes, not safetensors; convert it with\n"
        "  python -c \"{1}\" {2} converted.safetensors",
        file.path(), kConverter, support::shell_word(file.path()));
  }
  if (head.starts_with("version https://git-lfs")) {
    support::fail<DataError>("'{}' is only a Git LFS pointer; fetch the file with `git lfs pull`",
                             file.path());
  }
  support::fail<DataError>("'{}' ({}) is not a safetensors file; check the path", file.path(),
                           support::format_bytes(file.size()));
}

std::string read_header_text(const support::InputFile& file) {
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    reject_header(file, fmt::format("it claims a header of {} bytes, and the limit is {}", length,
                                    support::format_bytes(kMaxHeaderBytes)));
  }
  if (std::cmp_greater(length, file.size() - kLengthBytes)) {
    support::fail<DataError>("'{}' is truncated inside its header; copy it again", file.path());
  }
  std::string text(length, '\0');
  file.read(kLengthBytes, std::as_writable_bytes(std::span(text)));
  return text;
}

std::vector<std::int64_t> parse_sizes(const support::InputFile& file, const std::string& name,
                                      const Json& entry, const char* key) {
  const auto list = entry.find(key);
  const auto is_size = [](const Json& item) {
    return item.is_number_unsigned() &&
           item.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max() / 2;
  };
  if (list == entry.end() || !list->is_array() || list->size() > kMaxDimensions ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    reject_header(file, fmt::format("the {} of '{}' is not a list of at most {} sizes", key, name,
                                    kMaxDimensions));
  }
  return list->get<std::vector<std::int64_t>>();
}

bool fills_range(const StoredTensor& tensor, const std::vector<std::int64_t>& range) {
  try {
    return range.size() == 2 && range[1] - range[0] == tensor.bytes();
  } catch (const InvalidArgument&) {
    return false;  // The shape's product overflows.
  }
}

StoredTensor parse_tensor(const support::InputFile& file, const std::string& name,
                          const Json& entry, std::int64_t data_start) {
  const auto type = entry.find("dtype");
  if (type == entry.end() || !type->is_string() || type->get_ref<const std::string&>().empty()) {
    reject_header(file, fmt::format("'{}' has no dtype", name));
  }
  StoredTensor tensor{name, DType::uint8, parse_sizes(file, name, entry, "shape")};
  const std::vector<std::int64_t> range = parse_sizes(file, name, entry, "data_offsets");
  const auto* const known =
      std::find(kStoredTypeNames.begin(), kStoredTypeNames.end(), type->get<std::string>());
  if (known != kStoredTypeNames.end()) {
    tensor.dtype = static_cast<DType>(known - kStoredTypeNames.begin());
  } else if (range.size() == 2) {
    tensor.foreign_type = *type;
    tensor.shape = {range[1] - range[0]};
  }
  if (!fills_range(tensor, range)) {
    reject_header(file,
                  fmt::format("'{}' is {} {}, which does not match its bytes {}", name,
                              to_string(tensor.dtype), to_string(tensor.shape), to_string(range)));
  }
  tensor.offset = data_start + range[0];
  return tensor;
}

std::map<std::string, std::string> parse_metadata(const support::InputFile& file,
                                                  const Json& entry) {
  if (entry.is_null()) {
    return {};
  }
  const auto is_text = [](const Json& item) { return item.is_string(); };
  if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), is_text)) {
    reject_header(file, "its metadata does not map strings to strings");
  }
  return entry.get<std::map<std::string, std::string>>();
}

void require_exact_cover(const support::InputFile& file, const std::vector<StoredTensor>& tensors,
                         std::int64_t data_start) {
  std::int64_t end = data_start;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset != end) {
      reject_header(file,
                    fmt::format("'{}' overlaps another tensor or follows a gap", tensor.name));
    }
    end += tensor.bytes();
  }
  if (end > file.size()) {
    support::fail<DataError>("'{}' is truncated: it has {} of its {} bytes; copy it again",
                             file.path(), file.size(), end);
  }
  if (end < file.size()) {
    reject_header(file, fmt::format("{} bytes follow its last tensor", file.size() - end));
  }
}

}  // namespace

bool looks_like_safetensors(const support::InputFile& file) {
  const std::string head = file.head(kLengthBytes + 1);
  return head.size() > kLengthBytes && head.back() == '{';
}

SafetensorsHeader read_header(const support::InputFile& file) {
  if (!looks_like_safetensors(file)) {
    reject_other_format(file);
  }
  const std::string text = read_header_text(file);
  Json entries;
  try {
    support::read_json(text, [&](const Json& json) { entries = json; });
  } catch (const DataError& error) {
    reject_header(file, fmt::format("its header cannot be read, as {}", error.what()));
  }
  const std::int64_t data_start = kLengthBytes + std::ssize(text);
  SafetensorsHeader header;
  for (const auto& entry : entries.items()) {
    if (entry.key() == kMetadataKey) {
      header.metadata = parse_metadata(file, entry.value());
    } else {
      header.tensors.push_back(parse_tensor(file, entry.key(), entry.value(), data_start));
    }
  }
  // An empty tensor comes before the one that starts at the same byte.
  std::sort(header.tensors.begin(), header.tensors.end(), [](const auto& a, const auto& b) {
    return a.offset != b.offset ? a.offset < b.offset : a.bytes() < b.bytes();
  });
  require_exact_cover(file, header.tensors, data_start);
  return header;
}

std::string encode_header(const SafetensorsHeader& header) {
  Json entries = Json::object();
  if (!header.metadata.empty()) {
    entries[kMetadataKey] = header.metadata;
  }
  std::int64_t offset = 0;
  for (const StoredTensor& tensor : header.tensors) {
    if (tensor.name == kMetadataKey || tensor.shape.size() > kMaxDimensions) {
      support::fail("cannot store '{}': a tensor has at most {} dimensions and is not named {}",
                    tensor.name, kMaxDimensions, kMetadataKey);
    }
    Json& entry = entries[tensor.name];
    entry["dtype"] = kStoredTypeNames.at(static_cast<std::size_t>(tensor.dtype));
    entry["shape"] = tensor.shape;
    entry["data_offsets"] = Shape{offset, offset + tensor.bytes()};
    offset += tensor.bytes();
  }
  std::string text;
  try {
    text = entries.dump();
  } catch (const Json::type_error&) {
    support::fail(
        "a tensor's name or the metadata is not UTF-8, which safetensors needs; rename it");
  }
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  const std::int64_t length = std::ssize(text);
  if (length > kMaxHeaderBytes) {
    support::fail(
        "the names and metadata take {}, over the limit of {}; store large values as tensors",
        support::format_bytes(length), support::format_bytes(kMaxHeaderBytes));
  }
  std::string prefix(kLengthBytes, '\0');
  std::memcpy(prefix.data(), &length, kLengthBytes);
  return prefix + text;
}

}  // namespace millrace::data
