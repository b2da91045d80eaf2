#include <algorithm>

#include "cli/job.hpp"
#include "cli/report.hpp"

namespace millrace::cli {
namespace {

Profile with_stated_links(Profile profile, const Request& request) {
  if (request.profile.link) {
    profile = profile.with_link(*request.profile.link);
  }
  profile = profile.with_link_scaled(request.profile.link_scale);
  return request.profile.network
             ? profile.with_network(*request.profile.network, request.profile.devices_per_host)
             : profile;
}

Profile announce_and_measure(const Setup& setup, const std::vector<std::int64_t>& rows,
                             Console& console) {
  const Devices devices =
      setup.placement.devices_to_profile(setup.request.placement.device_options);
  const Precision precision = setup.placement.plan.precision;
  const DeviceInfo& first = devices.info(0);
  if (std::count(first.precisions.begin(), first.precisions.end(), precision) == 0) {
    fail("{} has no {}; use --precision fp32{}", first.name, to_string(precision),
         setup.task == Task::plan ? ", or --gpu for an estimate" : "");
  }
  const auto announce = [&](const std::vector<std::int64_t>& tried) {
    std::vector<std::string> sizes;
    sizes.reserve(tried.size());
    for (const std::int64_t size : tried) {
      sizes.push_back(std::to_string(size));
    }
    console.line(fmt::format("profiling {} on {}: its layers at {} rows, and the links{}",
                             setup.classifier.description.name,
                             joined(device_names({.devices = devices}), ","), joined(sizes),
                             needs_profile(setup.request) ? "" : " (--no-predict skips this)"));
  };
  return profile_what_fits(setup.classifier.model, devices,
                           {.rows = rows, .precision = precision, .optimizer = setup.optimizer},
                           console.warning_handler(), announce);
}

}  // namespace

bool needs_profile(const Request& request) {
  return request.tune.choose_micro_batches || request.tune.choose_schedule ||
         !request.profile.save.empty() || request.output.layers ||
         !request.output.compare.empty() || request.profile.afresh ||
         (request.plan.schedule == "search" && !request.plan.custom_schedule) ||
         std::ranges::count(request.sweep.schedules, "search") > 0;
}

std::optional<Profile> named_profile(const Request& request) {
  const bool named = !request.profile.gpu.empty() || !request.profile.path.empty();
  if (!request.profile.gpu.empty() && !request.profile.path.empty()) {
    fail("--gpu and --profile both say how fast the devices are; give one of them");
  }
  if (named && !request.profile.save.empty()) {
    fail("--save-profile keeps what is measured here; leave it, or --gpu or --profile, out");
  }
  if (request.profile.no_predict && (named || needs_profile(request) || request.states_links())) {
    fail(
        "--no-predict does not go with `auto` or any other flag that needs a profile; leave one "
        "out");
  }
  if (!named) {
    return std::nullopt;
  }
  return with_stated_links(request.profile.gpu.empty() ? Profile::load(request.profile.path)
                                                       : Profile::of_gpu(request.profile.gpu),
                           request);
}

std::optional<Profile> measure_profile(const Setup& setup, std::vector<std::int64_t> rows,
                                       Console& console) {
  const Request& request = setup.request;
  if (!request.profile.save.empty()) {
    // A saved profile should also serve other micro-batch sizes than this plan's.
    const std::vector<std::int64_t> more = rows_to_profile(
        setup.classifier.model, setup.placement.plan, {.choose_micro_batches = true});
    rows.insert(rows.end(), more.begin(), more.end());
  }
  std::optional<Profile> profile;
  try {
    profile = announce_and_measure(setup, rows, console);
  } catch (const InvalidArgument& error) {
    if (needs_profile(request)) {
      throw;
    }
    console.warn(
        fmt::format("no time is predicted, and a cut that is not named balances "
                    "arithmetic: {}",
                    error.what()));
    return std::nullopt;
  }
  if (!request.profile.save.empty()) {
    profile->save(request.profile.save);
    console.line("saved the profile to " + request.profile.save);
  }
  return with_stated_links(*profile, request);
}

}  // namespace millrace::cli
