#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/reference.hpp"

namespace millrace::test {
namespace {

/// The elements of one channel in one run.
struct RunColumn {
  std::int64_t channel;
  std::vector<std::int64_t> elements;
  std::vector<std::int64_t> entries;  ///< In "mean": one for each rank that holds some of its rows.
};

/// Found by walking the rows, without the arithmetic of core::Runs.
template <typename NormCase>
std::vector<RunColumn> run_columns(const NormCase& entry) {
  const core::Runs& runs = entry.runs;
  std::vector<RunColumn> columns;
  std::int64_t row = 0;
  std::int64_t pieces = 0;
  for (int rank = 0; rank < runs.ranks; ++rank) {
    const std::int64_t share = (runs.rows + runs.ranks - 1 - rank) / runs.ranks;
    for (std::int64_t own = 0; own < share; ++own, ++row) {
      const bool new_piece = own == 0 || row % runs.length == 0;
      columns.resize((row / runs.length + 1) * entry.channels);
      for (std::int64_t c = 0; c < entry.channels; ++c) {
        RunColumn& column = columns[row / runs.length * entry.channels + c];
        column.channel = c;
        for (std::int64_t p = 0; p < entry.positions; ++p) {
          column.elements.push_back((row * entry.positions + p) * entry.channels + c);
        }
        if (new_piece) {
          column.entries.push_back(pieces * entry.channels + c);
        }
      }
      pieces += new_piece ? 1 : 0;
    }
  }
  return columns;
}

/// The call with the shortcut's buffers in the places of the norm's.
checks::Call shortcut_of(checks::Call call) {
  for (const auto& [name, buffer] : checks::Buffers(call.buffers)) {
    if (name.ends_with('2')) {
      call.buffers[name.substr(0, name.size() - 1)] = buffer;
    }
  }
  return call;
}

Expected with_shortcut(Expected out, const Expected& shortcut) {
  for (const auto& [name, values] : shortcut) {
    out[name + "2"] = values;
  }
  return out;
}

template <typename NormCase>
checks::PoolCase pooling_of(const NormCase& entry, bool backward) {
  core::PoolShape pool = entry.extras.pool;
  pool.input.rows = entry.runs.rows;
  return {pool, true, backward};
}

/// One part after the other.
Expected expect_fused(checks::NormForwardCase entry, checks::Call call) {
  const checks::PoolCase pooling = pooling_of(entry, false);
  if (std::exchange(entry.extras, {}).pools()) {
    Expected out = test::expect(entry, call);
    call.values("x") = out.extract("y").mapped();
    out.merge(reference(pooling, call));
    return out;
  }
  checks::NormForwardCase plain = entry;
  plain.relu = plain.residual = false;
  Expected shortcut = test::expect(plain, shortcut_of(call));
  call.buffers["residual"].values = shortcut.extract("y").mapped();
  return with_shortcut(test::expect(entry, call), shortcut);
}

Expected expect_fused(checks::NormBackwardCase entry, checks::Call call) {
  const checks::PoolCase pooling = pooling_of(entry, true);
  if (std::exchange(entry.extras, {}).pools()) {
    call.values("term1") = reference(pooling, call).at("dx");
    return test::expect(entry, call);
  }
  Expected out = test::expect(entry, call);
  call.values("term1") = out.extract("dresidual").mapped();
  entry.relu = entry.residual = false;
  return with_shortcut(out, test::expect(entry, shortcut_of(call)));
}

}  // namespace

Expected expect(const checks::NormForwardCase& entry, const checks::Call& call) {
  if (entry.extras.shortcut || entry.extras.pools()) {
    return expect_fused(entry, call);
  }
  const checks::Values& x = call.values("x");
  const double momentum = checks::kNormMomentum;
  Expected out{{"y", entry.residual ? call.values("residual") : checks::Values(x.size())}};
  for (const char* name : {"running_mean", "running_variance"}) {
    out[name] = entry.runs.starts_from_zero ? checks::Values(entry.channels) : call.values(name);
  }
  for (const char* name : {"mean", "inverse_deviation"}) {
    if (call.has(name)) {
      out[name].resize(call.values(name).size());
    }
  }
  checks::Values& y = out["y"];
  for (const auto& [c, elements, entries] : run_columns(entry)) {
    const auto count = static_cast<double>(elements.size());
    double mean = 0;
    double squares = 0;
    for (const std::int64_t i : elements) {
      mean += x[i] / count;
    }
    for (const std::int64_t i : elements) {
      squares += (x[i] - mean) * (x[i] - mean);
    }
    double& running_mean = out["running_mean"][c];
    double& running_variance = out["running_variance"][c];
    const bool evaluates = entry.mode == Mode::evaluate;
    const double centre = evaluates ? running_mean : mean;
    const double inverse =
        1 / std::sqrt((evaluates ? running_variance : squares / count) + checks::kNormEpsilon);
    running_mean = std::lerp(running_mean, mean, momentum);
    running_variance = std::lerp(running_variance, squares / (count - 1), momentum);
    for (std::size_t k = 0; call.has("mean") && k < entries.size(); ++k) {
      out["mean"][entries[k]] = centre;
      out["inverse_deviation"][entries[k]] = inverse;
    }
    const double scale = call.values("scale")[c];
    const double shift = call.values("shift")[c];
    for (const std::int64_t i : elements) {
      y[i] += (x[i] - centre) * inverse * scale + shift;
      y[i] = entry.relu ? apply(entry.extras.function, y[i]) : y[i];
    }
  }
  for (const char* name : {"running_mean", "running_variance"}) {
    for (double& value : out[name]) {
      value *= std::pow(1 - momentum, entry.runs.later_runs);
    }
    if (entry.mode != Mode::train) {
      out.erase(name);
    }
  }
  return out;
}

Expected expect(const checks::NormBackwardCase& entry, const checks::Call& call) {
  if (entry.extras.shortcut || entry.extras.pools()) {
    return expect_fused(entry, call);
  }
  const checks::Values& x = call.values("x");
  const checks::Values* y = call.has("y") ? &call.values("y") : nullptr;
  checks::Values dy = call.values("term1");
  checks::Values dx(x.size());
  Expected out{{"dscale", call.values("dscale")}, {"dshift", call.values("dshift")}};
  for (const auto& [c, elements, entries] : run_columns(entry)) {
    const auto count = static_cast<double>(elements.size());
    const double mean = call.values("mean")[entries[0]];
    const double inverse = call.values("inverse_deviation")[entries[0]];
    const double scale = call.values("scale")[c];
    const double shift = call.values("shift")[c];
    double sum = 0;
    double weighted = 0;
    for (const std::int64_t i : elements) {
      const double normalised = (x[i] - mean) * inverse;
      if (entry.extras.function != Activation::relu) {
        dy[i] *= slope(entry.extras.function, normalised * scale + shift);
      } else if (entry.relu && (y != nullptr ? (*y)[i] : normalised * scale + shift) <= 0) {
        dy[i] = 0;
      }
      sum += dy[i];
      weighted += dy[i] * normalised;
    }
    for (const std::int64_t i : elements) {
      const double through_statistics = (sum + (x[i] - mean) * inverse * weighted) / count;
      dx[i] = scale * inverse * (dy[i] - (entry.frozen ? 0 : through_statistics));
    }
    out["dscale"][c] += weighted;
    out["dshift"][c] += sum;
  }
  out["dx"] = dx;
  if (entry.residual) {
    out["dresidual"] = dy;
  }
  return out;
}

}  // namespace millrace::test
