#pragma once

// The formats among which open_dataset chooses.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <millrace/data.hpp>

namespace millrace::data {

/// None if neither the folder nor its raw/ or */raw/ holds an IDX file under a usual name.
std::optional<Splits> open_idx_folder(const std::filesystem::path& folder);

/// Whether the file, after any gzip compression is undone, starts as an IDX file does.
bool looks_like_idx(const std::string& path);

/// None if neither the folder nor one below it, under the archives' names, holds CIFAR's files.
std::optional<Splits> open_cifar_folder(const std::filesystem::path& folder,
                                        const std::vector<std::string>& class_names);

/// Whether a file has one of CIFAR's names.
bool is_cifar_file(const std::filesystem::path& path);

/// None if the folder holds no image. Follows all of `options`.
std::optional<Splits> open_image_folder(const std::filesystem::path& folder,
                                        const DatasetOptions& options);

/// One image, or those in a folder and below it: see DatasetOptions::unlabelled.
Splits open_unlabelled_images(const std::filesystem::path& path, const DatasetOptions& options);

Splits open_safetensors_dataset(const std::string& path);

}  // namespace millrace::data
