#include "data/split_folders.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string_view>

#include "data/folder.hpp"
#include "data/image_list.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

/// Words that mark a folder as a split. The first two name training data. Of the others, the first
/// that exists is scored.
constexpr std::array<std::string_view, 10> kSplitWords{"train", "training", "val",  "validation",
                                                       "valid", "dev",      "eval", "evaluation",
                                                       "test",  "testing"};
constexpr int kFirstScoredWord = 2;
constexpr int kFirstTestWord = 8;
/// Words that are ignored in a split's name, as in "TrainingSet" or "val_images".
constexpr std::array<std::string_view, 6> kFillerWords{"",        "set",    "data",
                                                       "dataset", "images", "split"};

/// A name such as "seg_train", "TrainingSet" or "val2017".
struct SplitName {
  int word = 0;      ///< Its place in kSplitWords.
  std::string stem;  ///< The other words. The splits of one data set have the same.
  std::string folder;
};

std::optional<SplitName> as_split(const std::string& folder) {
  std::string spaced = lower_case(folder);
  std::replace_if(
      spaced.begin(), spaced.end(), [](unsigned char c) { return c < 'a'; }, ' ');
  const auto is_filler = [](std::string_view word) {
    return std::count(kFillerWords.begin(), kFillerWords.end(), word) > 0;
  };
  SplitName name{.word = -1, .folder = folder};
  for (const std::string& word : support::words_of(spaced)) {
    const auto* found = std::find_if(kSplitWords.begin(), kSplitWords.end(), [&](auto split) {
      return word.starts_with(split) && is_filler(word.substr(split.size()));
    });
    if (found != kSplitWords.end() && name.word < 0) {
      name.word = static_cast<int>(found - kSplitWords.begin());
    } else if (!is_filler(word)) {
      name.stem += word + " ";
    }
  }
  return name.word < 0 ? std::nullopt : std::optional(name);
}

/// The folders that are named as the splits of one data set, training data first.
std::vector<SplitName> split_names(const Names& folders) {
  std::vector<SplitName> names;
  for (const std::string& folder : folders) {
    if (const std::optional<SplitName> name = as_split(folder)) {
      names.push_back(*name);
    }
  }
  const auto key = [](const SplitName& name) {
    return std::tuple(name.word >= kFirstScoredWord, name.stem.size(), name.word,
                      name.folder.size());
  };
  std::stable_sort(names.begin(), names.end(),
                   [&](const SplitName& a, const SplitName& b) { return key(a) < key(b); });
  const std::string stem = names.empty() ? "" : names.front().stem;
  std::erase_if(names, [&](const SplitName& name) { return name.stem != stem; });
  return names;
}

bool has_training_and_scored(const std::vector<SplitName>& names) {
  return !names.empty() && names.front().word < kFirstScoredWord &&
         names.back().word >= kFirstScoredWord;
}

bool holds_only_folders(const fs::path& folder) {
  return !list_folder(folder).folders.empty() && !holds_images(folder);
}

bool are_classes(const Names& folders, const Names& classes) {
  const std::set<std::string> known(classes.begin(), classes.end());
  return std::all_of(folders.begin(), folders.end(),
                     [&](const std::string& name) { return known.contains(name); });
}

/// Goes down through folders that only wrap one other, as unpacked archives do.
fs::path unwrapped(fs::path folder, const Names& classes) {
  for (std::set<fs::path> visited; visited.insert(fs::canonical(folder)).second;) {
    const Names inner = list_folder(folder).folders;
    if (inner.size() != 1 || are_classes(inner, classes) ||
        list_folder(folder / inner[0]).folders.empty()) {
      break;
    }
    folder /= inner[0];
  }
  return folder;
}

[[noreturn]] void refuse_as_ambiguous(const fs::path& root, const Names& folders,
                                      const std::string& doubt) {
  support::fail<DataError>(
      "the folders in '{}' ({}) may be classes or splits, since {}; if they are classes, list them "
      "with --class-names, and otherwise name them train and val, or give the path of one",
      root.string(), support::join(folders, 5), doubt);
}

/// Splits under unknown names, or a folder of several data sets, would otherwise be taken for
/// classes and trained on without an error.
void require_unlike_splits(const fs::path& root, const Names& folders) {
  std::map<Names, int> layouts;
  for (const std::string& folder : folders) {
    const Names inner = list_folder(root / folder).folders;
    if (inner.size() < 2 || holds_images(root / folder)) {
      continue;
    }
    if (has_training_and_scored(split_names(inner)) || ++layouts[inner] == std::ssize(folders)) {
      refuse_as_ambiguous(root, folders,
                          fmt::format("'{}' holds {}", folder, support::join(inner, 5)));
    }
  }
}

/// Without a split to score, a folder of images beside the training data may be one, or a class.
void require_alone(const fs::path& root, const Names& folders, const std::string& train) {
  for (const std::string& folder : folders) {
    if (folder != train && ImageList().add_tree(root / folder, 0) > 0) {
      refuse_as_ambiguous(root, folders, fmt::format("'{}' lies beside '{}'", train, folder));
    }
  }
}

SplitFolders choose_splits(const fs::path& root, const Names& folders,
                           const std::vector<SplitName>& names, const Names& classes) {
  SplitFolders splits{unwrapped(root / names[0].folder, classes)};
  if (names[0].word >= kFirstScoredWord) {
    return splits;
  }
  if (names.size() > 1 && names[1].word < kFirstScoredWord) {
    support::fail<DataError>(
        "'{}' has training data in both '{}' and '{}'; merge them, or move one away", root.string(),
        names[0].folder, names[1].folder);
  }
  if (names.size() == 1 && classes.empty()) {
    require_alone(root, folders, names[0].folder);
  }
  for (const SplitName& name : std::span(names).subspan(1)) {
    // A competition's test images come without classes, and cannot be scored.
    const fs::path scored = unwrapped(root / name.folder, classes);
    const Names inner = list_folder(scored).folders;
    if (name.word < kFirstTestWord || !(inner.empty() || inner == Names{name.folder})) {
      splits.test = scored;
      break;
    }
  }
  return splits;
}

}  // namespace

SplitFolders find_splits(const fs::path& given, const Names& classes) {
  const fs::path root = unwrapped(given, classes);
  const Names folders = list_folder(root).folders;
  if (are_classes(folders, classes)) {
    return {root};
  }
  // Beside "car" and "ship", a "train" or a "test_tube" that holds images itself is a class.
  const std::vector<SplitName> names = split_names(folders);
  if (names.size() == folders.size() || has_training_and_scored(names) ||
      (!names.empty() && names[0].word < kFirstScoredWord &&
       holds_only_folders(root / names[0].folder))) {
    return choose_splits(root, folders, names, classes);
  }
  require_unlike_splits(root, folders);
  return {root};
}

}  // namespace millrace::data
