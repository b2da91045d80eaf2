#include "data/safetensors_header.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/text.hpp"
#include "data/json_depth.hpp"

namespace millrace::data {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::int64_t kLengthBytes = 8;
constexpr std::int64_t kMaxHeaderBytes = 16 << 20;
constexpr std::size_t kMaxDimensions = 16;
constexpr int kMaxHeaderDepth = 8;
constexpr const char* kMetadataKey = "__metadata__";

/// In the order of DType.
constexpr std::array<std::string_view, 7> kStoredTypeNames{"F32", "BF16", "F16", "F64",
                                                           "U8",  "I32",  "I64"};

[[noreturn]] void reject_header(const InputFile& file, const std::string& cause) {
  core::fail<DataError>("'{}' is damaged: {}; copy or save it again", file.path(), cause);
}

std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char letter : text) {
    word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  }
  return word + "'";
}

[[noreturn]] void reject_other_format(const InputFile& file) {
  const std::string head = file.head(32);
  const bool pickle = head.size() > 1 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5;
  if (pickle || head.starts_with("PK\x03\x04")) {
    core::fail<DataError>(
        "'{0}' is a zip or pickle file, as torch.save writes, not safetensors; convert it with\n"
        "  python -c \"import sys, torch, safetensors.torch as s; d = torch.load(sys.argv[1], "
        "'cpu', "
        "weights_only=True); d = d.get('state_dict', d.get('model', d)); s.save_file({{k: "
        "v.contiguous().clone() for k, v in d.items()}}, sys.argv[2])\" {1} converted.safetensors",
        file.path(), shell_word(file.path()));
  }
  if (head.starts_with("version https://git-lfs")) {
    core::fail<DataError>("'{}' is only a Git LFS pointer; fetch the file with `git lfs pull`",
                          file.path());
  }
  core::fail<DataError>("'{}' ({}) is not a safetensors file; check the path", file.path(),
                        core::format_bytes(file.size()));
}

std::string read_header_text(const InputFile& file) {
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    reject_header(file, fmt::format("it claims a header of {} bytes, and the limit is {}", length,
                                    core::format_bytes(kMaxHeaderBytes)));
  }
  if (std::cmp_greater(length, file.size() - kLengthBytes)) {
    core::fail<DataError>("'{}' is truncated inside its header; copy it again", file.path());
  }
  std::string text(length, '\0');
  file.read(kLengthBytes, std::as_writable_bytes(std::span(text)));
  return text;
}

std::vector<std::int64_t> parse_sizes(const InputFile& file, const std::string& name,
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

DType parse_dtype(const InputFile& file, const std::string& name, const Json& entry) {
  const auto stored = entry.find("dtype");
  if (stored == entry.end() || !stored->is_string()) {
    reject_header(file, fmt::format("'{}' has no dtype", name));
  }
  const auto& text = stored->get_ref<const std::string&>();
  const auto* const known = std::find(kStoredTypeNames.begin(), kStoredTypeNames.end(), text);
  if (known == kStoredTypeNames.end()) {
    core::fail<DataError>("'{}' stores '{}' as {}; convert it to one of {}", file.path(), name,
                          text, core::join({kStoredTypeNames.begin(), kStoredTypeNames.end()}));
  }
  return static_cast<DType>(known - kStoredTypeNames.begin());
}

bool fills_range(const StoredTensor& tensor, const std::vector<std::int64_t>& range) {
  try {
    return range.size() == 2 && range[1] - range[0] == tensor.bytes();
  } catch (const InvalidArgument&) {
    return false;  // The shape's product overflows.
  }
}

StoredTensor parse_tensor(const InputFile& file, const std::string& name, const Json& entry,
                          std::int64_t data_start) {
  StoredTensor tensor{name, parse_dtype(file, name, entry),
                      parse_sizes(file, name, entry, "shape")};
  const std::vector<std::int64_t> range = parse_sizes(file, name, entry, "data_offsets");
  if (!fills_range(tensor, range)) {
    reject_header(file,
                  fmt::format("'{}' is {} {}, which does not match its bytes {}", name,
                              to_string(tensor.dtype), to_string(tensor.shape), to_string(range)));
  }
  tensor.offset = data_start + range[0];
  return tensor;
}

std::map<std::string, std::string> parse_metadata(const InputFile& file, const Json& entry) {
  if (entry.is_null()) {
    return {};
  }
  const auto is_text = [](const Json& item) { return item.is_string(); };
  if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), is_text)) {
    reject_header(file, "its metadata does not map strings to strings");
  }
  return entry.get<std::map<std::string, std::string>>();
}

void require_exact_cover(const InputFile& file, const std::vector<StoredTensor>& tensors,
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
    core::fail<DataError>("'{}' is truncated: it has {} of its {} bytes; copy it again",
                          file.path(), file.size(), end);
  }
  if (end < file.size()) {
    reject_header(file, fmt::format("{} bytes follow its last tensor", file.size() - end));
  }
}

}  // namespace

bool looks_like_safetensors(const InputFile& file) {
  const std::string head = file.head(kLengthBytes + 1);
  return head.size() > kLengthBytes && head.back() == '{';
}

SafetensorsHeader read_header(const InputFile& file) {
  if (!looks_like_safetensors(file)) {
    reject_other_format(file);
  }
  const std::string text = read_header_text(file);
  if (json_depth(text) > kMaxHeaderDepth) {
    reject_header(file, fmt::format("its header nests more than {} deep", kMaxHeaderDepth));
  }
  const Json entries = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!entries.is_object()) {
    reject_header(file, "its header is not valid JSON");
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
      core::fail("cannot store '{}': a tensor has at most {} dimensions and is not named {}",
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
    core::fail("a tensor's name or the metadata is not UTF-8, which safetensors needs; rename it");
  }
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  const std::int64_t length = std::ssize(text);
  if (length > kMaxHeaderBytes) {
    core::fail(
        "the names and metadata take {}, over the limit of {}; store large values as tensors",
        core::format_bytes(length), core::format_bytes(kMaxHeaderBytes));
  }
  std::string prefix(kLengthBytes, '\0');
  std::memcpy(prefix.data(), &length, kLengthBytes);
  return prefix + text;
}

}  // namespace millrace::data
