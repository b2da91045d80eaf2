#include "data/idx_file.hpp"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "data/byte_rows.hpp"
#include "data/formats.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

constexpr std::int64_t kMaxDeflateRatio = 1032;
/// A gzipped file that claims more is unpacked once without storing, before memory is taken for it.
constexpr std::int64_t kMostBytesOnTrust = 256 << 20;
constexpr std::uint8_t kIdxUnsignedByte = 0x08;

/// zlib passes a file that is not gzipped through as it is.
class GzipReader {
 public:
  explicit GzipReader(const std::string& path)
      : path_(path),
        file_bytes_(support::InputFile(path).size()),
        file_(gzopen(path.c_str(), "rbe")) {
    if (!file_) {
      support::fail<DataError>("cannot open '{}'; check the path", path);
    }
    gzbuffer(file_.get(), 1U << 17U);
  }

  /// False if the file cannot yield that many bytes.
  [[nodiscard]] bool may_hold(std::int64_t bytes) const {
    if (gzdirect(file_.get()) != 0) {
      return bytes <= file_bytes_;
    }
    return bytes <= file_bytes_ * kMaxDeflateRatio &&
           (bytes <= kMostBytesOnTrust || GzipReader(path_).skip(bytes));
  }

  /// False if the contents end first.
  [[nodiscard]] bool fill(std::span<std::byte> bytes) { return read(bytes) == bytes.size(); }

  /// Returns the number of bytes that were left to read, up to the span's size.
  [[nodiscard]] std::size_t read(std::span<std::byte> bytes) {
    const std::size_t count = gzfread(bytes.data(), 1, bytes.size(), file_.get());
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status != Z_OK) {
      support::fail<DataError>("'{}' is {}; download it again", path_,
                               status == Z_BUF_ERROR ? "truncated" : "damaged");
    }
    return count;
  }

 private:
  struct Close {
    void operator()(gzFile file) const { gzclose(file); }
  };

  /// False if the contents end first.
  [[nodiscard]] bool skip(std::int64_t bytes) {
    std::vector<std::byte> chunk(1 << 20);
    for (; bytes > 0; bytes -= std::ssize(chunk)) {
      if (!fill(std::span(chunk).first(std::min<std::size_t>(bytes, chunk.size())))) {
        return false;
      }
    }
    return true;
  }

  std::string path_;
  std::int64_t file_bytes_;
  std::unique_ptr<gzFile_s, Close> file_;
};

/// An IDX file starts with two zeros, the element type and the number of dimensions.
using IdxMagic = std::array<std::uint8_t, 4>;

bool read_idx_magic(GzipReader& reader, IdxMagic& magic) {
  return reader.fill(std::as_writable_bytes(std::span(magic))) && magic[0] == 0 && magic[1] == 0 &&
         magic[2] >= kIdxUnsignedByte && magic[3] >= 1 && magic[3] <= 4;
}

Shape read_idx_shape(GzipReader& reader, const std::string& path) {
  IdxMagic magic{};
  if (!read_idx_magic(reader, magic)) {
    support::fail<DataError>("'{}' is not an IDX file; download it again", path);
  }
  if (magic[2] != kIdxUnsignedByte) {
    support::fail<DataError>("'{}' has the IDX type {:#04x}; convert it to unsigned bytes (0x08)",
                             path, magic[2]);
  }
  Shape shape(magic[3]);
  for (std::int64_t& size : shape) {
    std::array<std::uint8_t, 4> big_endian{};
    if (!reader.fill(std::as_writable_bytes(std::span(big_endian)))) {
      support::fail<DataError>("'{}' is truncated inside its header; download it again", path);
    }
    for (const std::uint8_t digit : big_endian) {
      size = size * 256 + digit;
    }
  }
  return shape;
}

}  // namespace

bool looks_like_idx(const std::string& path) {
  GzipReader reader(path);
  IdxMagic magic{};
  return read_idx_magic(reader, magic);
}

Tensor read_idx(const std::string& path) {
  GzipReader reader(path);
  const Shape shape = read_idx_shape(reader, path);
  double bytes = 1;  // Four 32-bit sizes can overflow any integer.
  for (const std::int64_t size : shape) {
    bytes *= static_cast<double>(size);
  }
  if (bytes == 0 || bytes > static_cast<double>(kMaxBytesInMemory)) {
    support::fail<DataError>("'{}' claims the shape {}; an IDX file must hold from 1 byte to {}",
                             path, to_string(shape), support::format_bytes(kMaxBytesInMemory));
  }
  const auto truncated = [&] {
    support::fail<DataError>("'{}' is truncated: it cannot fill its shape {}; download it again",
                             path, to_string(shape));
  };
  if (!reader.may_hold(element_count(shape))) {
    truncated();
  }
  Tensor tensor(DType::uint8, shape);
  // zlib looks for the checksum only when a read runs past the last byte, so that byte comes apart.
  const std::span<std::byte> body = tensor.bytes().first(tensor.bytes().size() - 1);
  std::array<std::byte, 2> end{};
  const std::size_t count = reader.fill(body) ? reader.read(end) : 0;
  if (count == 0) {
    truncated();
  }
  if (count > 1) {
    support::fail<DataError>("'{}' is longer than its shape {}; download it again", path,
                             to_string(shape));
  }
  tensor.bytes().back() = end[0];
  return tensor;
}

}  // namespace millrace::data
