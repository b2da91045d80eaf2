// The parts of Processes that need no device and no MPI.

#include <millrace/processes.hpp>

#include <algorithm>
#include <cstring>
#include <set>

#include <millrace/data.hpp>

#include "core/digest.hpp"
#include "core/need.hpp"
#include "core/peers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using Facts = std::map<std::string, std::string>;

constexpr std::int64_t kComparedDataBytes = 64 << 20;

std::string encode_facts(const Facts& facts) {
  std::string bytes;
  for (const auto& [name, value] : facts) {
    bytes += fmt::format("{}:{}{}:{}", name.size(), name, value.size(), value);
  }
  return bytes;
}

Facts decode_facts(std::string_view bytes) {
  const auto take = [&] {
    std::size_t length = 0;
    for (; !bytes.empty() && bytes.front() != ':'; bytes.remove_prefix(1)) {
      length = 10 * length + (bytes.front() - '0');
    }
    if (length >= bytes.size()) {
      support::fail("the processes made different joint calls; make the same ones, in one order");
    }
    std::string word(bytes.substr(1, length));
    bytes.remove_prefix(length + 1);
    return word;
  };
  Facts facts;
  while (!bytes.empty()) {
    std::string name = take();
    facts[name] = take();
  }
  return facts;
}

/// For each fact on which they disagree, the first rank that differs from rank 0.
std::vector<std::string> differences_among(const std::vector<Facts>& ranks) {
  std::set<std::string> names;
  for (const Facts& facts : ranks) {
    for (const auto& fact : facts) {
      names.insert(fact.first);
    }
  }
  std::vector<std::string> differences;
  for (const std::string& name : names) {
    const auto value = [&](std::size_t rank) {
      const auto found = ranks[rank].find(name);
      return found == ranks[rank].end() ? "none" : found->second;
    };
    for (std::size_t rank = 1; rank < ranks.size(); ++rank) {
      if (value(rank) != value(0)) {
        differences.push_back(
            fmt::format("{} (rank 0: {}; rank {}: {})", name, value(0), rank, value(rank)));
        break;
      }
    }
  }
  return differences;
}

}  // namespace

int Processes::rank() const {
  return peers_ ? peers_->place().index : 0;
}

int Processes::size() const {
  return peers_ ? peers_->place().count : 1;
}

int Processes::local_rank() const {
  return peers_ ? peers_->locality.host.index : 0;
}

int Processes::local_size() const {
  return peers_ ? peers_->locality.host.count : 1;
}

std::vector<std::string> Processes::all_gather(const std::string& bytes) const {
  return size() > 1 ? peers_->gather(bytes) : std::vector{bytes};
}

void Processes::require_same(const Facts& facts) const {
  std::vector<Facts> ranks;
  for (const std::string& bytes : all_gather(encode_facts(facts))) {
    ranks.push_back(decode_facts(bytes));
  }
  const std::vector<std::string> differences = differences_among(ranks);
  if (!differences.empty()) {
    support::fail("the processes differ in {}; start them all with the same settings and files",
                  support::join(differences));
  }
}

void Processes::require_same_data(const Dataset& data, const Shard& shard) const {
  if (size() == 1) {
    return;
  }
  std::vector<std::string> fields;
  for (const Field& field : data.fields()) {
    fields.push_back(
        fmt::format("{} {} {}", field.name, to_string(field.dtype), to_string(field.shape)));
  }
  core::Digest labels;
  labels.add_labels(data);
  core::Digest values;
  const bool reads = rank() == 0 || core::need_of(data, shard) == core::Need::rows;
  if (reads) {
    values.add_rows(data, kComparedDataBytes);
    values.add(data.fingerprint());
  }
  const std::string first = all_gather(values.text()).front();
  require_same({{"the data's rows", std::to_string(data.rows())},
                {"the data's fields", support::join(fields, fields.size())},
                {"the data's values", (reads ? values.text() : first) + "-" + labels.text()}});
}

void Processes::abandon(const std::string& reason, int status) const {
  if (status < 1) {
    support::fail("a job cannot be abandoned with the status {}; give 1 or more", status);
  }
  if (peers_) {
    peers_->abandon(reason, status);
  }
}

}  // namespace millrace
