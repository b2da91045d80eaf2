#include "fuzz/parsers.hpp"

#include <arpa/inet.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include <millrace/data.hpp>
#include <millrace/onnx.hpp>
#include <millrace/profile.hpp>
#include <millrace/safetensors.hpp>

#include "data/image/decoder.hpp"
#include "data/scratch.hpp"
#include "plan/schedule/text.hpp"
#include "support/text.hpp"
#include "train/checkpoint_file.hpp"

namespace millrace::test {
namespace {

void require_property(bool holds, const char* property) {
  if (!holds) {
    throw std::logic_error(property);
  }
}

/// Writes a file in a folder that lasts as long as the program, and returns its path.
std::string stored(const std::string& name, const std::string& contents) {
  static const ScratchFolder folder;
  std::error_code absent;
  std::filesystem::remove(folder / name, absent);  // Some file systems flush when overwritten.
  write_file(folder / name, contents);
  return folder / name;
}

std::filesystem::path folder_of(const std::filesystem::path& path) {
  return path.parent_path();
}

/// An input that starts with a brace is a line of JSON and then the tensors' bytes. It gets the
/// header's length, which few mutations would leave right.
std::string stored_safetensors(const std::string& input) {
  if (!input.starts_with('{')) {
    return stored("tensors", input);
  }
  const std::uint64_t length = std::min(input.find('\n'), input.size() - 1) + 1;
  return stored("tensors", std::string(reinterpret_cast<const char*>(&length), 8) + input);
}

/// Reads the first and the last row for both purposes.
void read_rows(const Dataset& data, const std::string& input) {
  std::vector<std::byte> image(element_count(data.fields()[0].shape) *
                               size_of(data.fields()[0].dtype));
  std::int64_t label = 0;
  const std::array<std::span<std::byte>, 2> destinations{
      image, std::as_writable_bytes(std::span(&label, 1))};
  const std::uint64_t key = std::hash<std::string>()(input);
  for (const RowRequest& request :
       {RowRequest{0, Purpose::evaluate, key}, RowRequest{data.rows() - 1, Purpose::train, key}}) {
    data.read(request, destinations);
    require_property(label >= 0 && label < data.classes(), "a label is among the classes");
  }
}

void parse_safetensors(const std::string& input) {
  const std::string path = stored_safetensors(input);
  if (read_safetensors(path).tensors.contains("images")) {
    read_rows(*open_dataset(path, {.augment = true}).train, input);
  }
}

/// As docs/reference/file-formats.md defines it. No mutation would pass the stored one.
void renew_checksum(Safetensors& file) {
  const std::string key = "millrace.checkpoint.crc32";
  file.metadata.erase(key);
  std::string covered;
  for (const auto& [name, value] : file.metadata) {
    covered += name + '\0' + value + '\0';
  }
  for (const auto& [name, tensor] : file.tensors) {
    covered += name + '\0' + to_string(tensor.dtype()) + '\0';
    for (const auto bytes :
         {std::as_bytes(std::span(tensor.shape())), std::as_bytes(tensor.bytes())}) {
      covered.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    }
  }
  file.metadata[key] = fmt::format(
      "{:08x}", crc32_z(0, reinterpret_cast<const Bytef*>(covered.data()), covered.size()));
}

/// The first line is the state's JSON, spared the escaping. The rest is a safetensors file.
void parse_checkpoint(const std::string& input) {
  const std::size_t end = std::min(input.find('\n'), input.size());
  Safetensors file =
      read_safetensors(stored_safetensors(input.substr(std::min(end + 1, input.size()))));
  file.metadata["millrace.checkpoint.state"] = input.substr(0, end);
  renew_checksum(file);
  const training::CheckpointFile checkpoint = training::decode_checkpoint(std::move(file), "input");
  require_property(!checkpoint.models.empty(), "a checkpoint holds a model");
  for (const training::TrainingState& state : checkpoint.models) {
    require_property(state.steps >= 0, "steps are counted from 0");
    require_property(training::changed_settings(state, state).empty(), "settings equal themselves");
  }
}

/// The images' file, then "LABELS", then the labels' file.
void parse_idx(const std::string& input) {
  const std::string mark = "LABELS";
  const std::size_t end = std::min(input.find(mark), input.size());
  stored("idx/train-labels-idx1-ubyte", input.substr(std::min(end + mark.size(), input.size())));
  const std::string images = stored("idx/train-images-idx3-ubyte", input.substr(0, end));
  read_rows(*open_dataset(folder_of(images), {.image_size = Size2d(3, 5), .augment = true}).train,
            input);
}

/// The names' file, then a zero, then the records. A count of lines over 50 makes it CIFAR-100.
/// Records that end with a plus are filled up with zeros.
void parse_cifar(const std::string& input) {
  const std::string names = input.substr(0, input.find('\0'));
  std::string records = input.substr(std::min(names.size() + 1, input.size()));
  const bool fine = std::count(names.begin(), names.end(), '\n') > 50;
  const std::size_t record = fine ? 3074 : 3073;
  if (records.ends_with('+')) {
    records.resize((records.size() + record - 1) / record * record);
  }
  stored(fine ? "100/fine_label_names.txt" : "10/batches.meta.txt", names);
  const std::string path = stored(fine ? "100/train.bin" : "10/data_batch_1.bin", records);
  read_rows(*open_dataset(folder_of(path), {.augment = true}).train, input);
}

/// A PNG's chunks are a length, a type, the data and a checksum, which is made right.
std::string with_png_checksums(std::string file) {
  std::size_t at = file.starts_with("\x89PNG") ? 8 : file.size();
  while (file.size() >= at + 12) {
    std::uint32_t word = 0;
    std::memcpy(&word, &file[at], 4);
    const std::size_t length = ntohl(word);
    if (length <= file.size() - at - 12) {
      word = htonl(crc32_z(0, reinterpret_cast<const Bytef*>(&file[at + 4]), length + 4));
      std::memcpy(&file[at + 8 + length], &word, 4);
    }
    at += length + 12;
  }
  return file;
}

void parse_image(const std::string& input) {
  constexpr std::int64_t kMostPixels = 1 << 18;  // More would only be slow.
  const std::string path = stored("images/class/image.jpg", with_png_checksums(input));
  const Size2d size = data::open_image(path)->size();
  if (std::int64_t{size.height} * size.width <= kMostPixels) {
    const DatasetOptions options{.image_size = Size2d(3, 5),
                                 .augment = true,
                                 .interpolation = static_cast<Interpolation>(input.size() % 2),
                                 .class_names = {"class"}};
    read_rows(*open_dataset(folder_of(folder_of(path)), options).train, input);
  }
}

void parse_schedule(const std::string& input) {
  const Schedule schedule = planning::parse_schedule(input, "input");
  require_property(
      planning::parse_schedule(planning::format_schedule(schedule), "output") == schedule,
      "a schedule survives writing and reading");
}

[[maybe_unused]] void parse_onnx(const std::string& input) {
  const OnnxModel read = read_onnx(stored("net.onnx", input));
  const std::string copy = stored("copy.onnx", "");
  write_onnx(copy, read.model, read.weights);
  require_property(std::filesystem::file_size(copy) > 0, "what was read can be written");
}

void parse_profile(const std::string& input) {
  const Profile profile = Profile::load(stored("profile", input));
  for (const Link link : {profile.link(-1, 0), profile.link(0, 1), profile.link(2, 2)}) {
    require_property(std::isfinite(link.latency + 1 / link.bandwidth), "a copy takes finite time");
  }
}

}  // namespace

const std::map<std::string, FuzzedParser>& fuzzed_parsers() {
  static const std::map<std::string, FuzzedParser> parsers {
    {"checkpoint", parse_checkpoint}, {"cifar", parse_cifar}, {"idx", parse_idx},
        {"image", parse_image},
#if MILLRACE_HAS_ONNX
        {"onnx", parse_onnx},
#endif
        {"profile", parse_profile}, {"safetensors", parse_safetensors}, {
      "schedule", parse_schedule
    }
  };
  return parsers;
}

}  // namespace millrace::test
