#include "train/best_weights.hpp"

#include <filesystem>

#include "data/safetensors_header.hpp"
#include "support/json.hpp"
#include "support/text.hpp"
#include "train/trainer_impl.hpp"

namespace millrace::training {
namespace {

constexpr const char* kScoreKey = "millrace.score";

bool is_better(const BestScore& score, const BestScore& other) {
  return score.accuracy != other.accuracy ? score.accuracy > other.accuracy
                                          : score.loss < other.loss;
}

}  // namespace

BestWeights::BestWeights(Members members, const Splits& data, const TrainingOptions& options)
    : members_(members), options_(options) {
  if (options.save_best.empty() || members[0].impl().options.processes.rank() > 0) {
    return;
  }
  files_ = support::member_files({"--save-best", options.save_best},
                                 members.ensemble() != nullptr ? members.size() : 0);
  fingerprint_ = data.test->fingerprint();
  std::error_code missing;
  if (members[0].steps() > 0 && std::filesystem::file_size(files_[0].path, missing) > 0 &&
      !missing) {
    read_score();
  }
}

void BestWeights::read_score() {
  const std::string& path = files_[0].path;
  auto metadata = data::read_header(support::InputFile(path)).metadata;
  metadata.try_emplace(kScoreKey, "{}");
  try {
    support::read_json(metadata.at(kScoreKey), [&](const nlohmann::json& json) {
      if (json.value("data_fingerprint", "") != fingerprint_ || !json.contains("step")) {
        support::fail<DataError>("it has no score on this test split");
      }
      best_ = {json.at("step").get<std::int64_t>(), json.at("accuracy").get<double>(),
               json.at("loss").get<double>()};
    });
  } catch (const DataError& error) {
    support::fail<DataError>(
        "--save-best cannot tell whether later weights are better than '{}': {}; name another "
        "file, or remove that",
        path, error.what());
  }
  support::tell(options_.on_note, "{} holds step {}, and only a better score replaces it", path,
                best_.value().step);
}

void BestWeights::offer(const Scores& scores) {
  const BestScore score{members_[0].steps(), scores.total > 0 ? scores.accuracy() : 0, scores.loss};
  const bool improves = !files_.empty() && (!best_ || is_better(score, *best_));
  if (options_.save_best.empty() ||
      members_[0].impl().options.processes.all_gather(improves ? "yes" : "").front().empty()) {
    return;
  }
  if (files_.empty()) {
    members_[0].save_weights("");  // This rank only hands over its stages.
    return;
  }
  std::map<std::string, std::string> metadata = options_.metadata;
  metadata[kScoreKey] = nlohmann::json{
      {"step", score.step},
      {"accuracy", score.accuracy},
      {"loss", score.loss},
      {"data_fingerprint",
       fingerprint_}}.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  // Member 0 last: its score is the one that is read, and must not vouch for unwritten files.
  for (int member = members_.size() - 1; member >= 0; --member) {
    members_[member].save_weights(files_[member].path, metadata);
  }
  best_ = score;
  support::tell(options_.on_note, "saved step {}, the best so far, to {}", score.step,
                options_.save_best);
}

}  // namespace millrace::training
