#include "cli/training.hpp"

#include <algorithm>
#include <chrono>

#include "cli/resume.hpp"
#include "cli/text.hpp"

namespace millrace::cli {
namespace {

bool is_due(std::int64_t step, std::int64_t every) {
  return every > 0 && step % every == 0;
}

Json step_figures(const StepResult& result) {
  Json json;
  json["loss"] = result.loss();
  json["accuracy"] = result.accuracy().value_or(0);
  if (const std::optional<double> norm = result.gradient_norm()) {
    json["gradient_norm"] = *norm;
  }
  return json;
}

/// The members' means, and each one's own.
Json ensemble_figures(const std::vector<StepResult>& results) {
  Json members = Json::array();
  Json json = Json::object();
  for (const StepResult& result : results) {
    members.push_back(step_figures(result));
    for (const auto& figure : members.back().items()) {
      json[figure.key()] = json.value(figure.key(), 0.0) + figure.value().get<double>();
    }
  }
  for (Json& sum : json) {
    sum = sum.get<double>() / static_cast<double>(results.size());
  }
  json["members"] = members;
  return json;
}

}  // namespace

void Training::prepare() {
  const Request& request = job_.request;
  if (request.eval_every > 0 && request.processes.rank() == 0 && !job_.workload.data.test) {
    refuse(
        "--eval-every scores the test split, and '{}' has none; give --eval-every 0, or leave it "
        "out",
        request.data);
  }
  if (request.resumed) {
    if (resumed_steps_ != request.resumed->checkpoint.steps) {
      refuse("'{}' changed while it was read; end the run that is writing it", request.resume);
    }
    announce_resumption(job_, steps_, console_);
    loader_.seek(starting_position(job_));
    const LoaderPosition start = loader_.position();
    const std::int64_t left = (job_.workload.data.train->rows() - start.row) / request.batch;
    progress_.resume_at(resumed_steps_, (start.epoch + 1) * loader_.batches_per_epoch() - left);
  }
  position_ = loader_.position();
  stepper_.on_end([this](const std::vector<StepResult>& results, double seconds) {
    log_step(results, seconds);
  });
}

void Training::run(const std::function<Json()>& score) {
  const Request& request = job_.request;
  stepper_.restart_clock();
  while (step_ < steps_) {
    stop_on(vote_.before_step());
    take_step();
    if (step_ < steps_ &&
        (is_due(step_, request.checkpoint_every) || is_due(step_, request.eval_every))) {
      pause(score);
    }
  }
  stepper_.drain();
}

void Training::take_step() {
  try {
    latest_batch_ = data_wait_.next(loader_, stepper_);
  } catch (const DataError& error) {
    if (step_ == resumed_steps_) {
      throw;
    }
    bad_data_ = bad_data_.empty() ? error.what() : bad_data_;
    if (job_.request.processes.size() == 1) {
      stop_on(StopVote::kBadData);
    }
    // The other ranks are inside this step, and all must save together. So this one trains on its
    // last rows again until they have heard.
    vote_.report_bad_data();
  }
  epochs_.push_back(position_.epoch);
  stepper_.step(latest_batch_);
  ++step_;
  position_ = loader_.position();
}

void Training::log_step(const std::vector<StepResult>& results, double seconds) {
  const std::int64_t epoch = epochs_.front();
  epochs_.pop_front();
  checkpointer_.observe(log().losses.back(), recent_mean(log().losses));
  if (!log_.is_open()) {
    return;
  }
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  Json json;
  json["epoch"] = epoch + 1;
  json["lr"] = results.front().learning_rate();
  json["seconds"] = seconds;
  json["time"] = time.count();
  json.update(job_.request.ensemble > 0 ? ensemble_figures(results)
                                        : step_figures(results.front()));
  log_.append(results.front().index(), json);
}

void Training::pause(const std::function<Json()>& score) {
  stepper_.drain();
  stop_on(vote_.now());
  if (is_due(step_, job_.request.checkpoint_every)) {
    checkpointer_.try_to_save(step_, position_);
  }
  if (is_due(step_, job_.request.eval_every) && job_.workload.data.test) {
    try {
      const Json scores = score();
      log_scores(scores);
      console_.line(fmt::format("step {}: test accuracy {:.2f}%, loss {:.4f}", step_,
                                100 * scores.at("accuracy").get<double>(),
                                scores.at("loss").get<double>()));
    } catch (const Interrupted&) {
      console_.line("the evaluation is left unfinished");  // The ranks stop together, below.
    } catch (const DeviceError&) {
      throw;
    } catch (const Error& error) {  // A bad test row is not worth the run.
      console_.warn(
          fmt::format("step {} was not scored, and training goes on: {}", step_, error.what()));
    }
  }
  stop_on(vote_.now());
  stepper_.restart_clock();
}

void Training::stop_on(int signal) {
  if (signal == 0) {
    return;
  }
  stepper_.drain();
  if (step_ > resumed_steps_ || !job_.request.checkpoint.empty()) {
    checkpointer_.rescue(step_, position_);
  }
  throw_for(signal, "");
}

void Training::throw_for(int signal, const char* remark) const {
  if (signal != StopVote::kBadData) {
    throw Interrupted(signal, fmt::format("interrupted after step {}{}", step_, remark));
  }
  const std::vector<std::string> causes = job_.request.processes.all_gather(bad_data_);
  throw DataError(*std::max_element(causes.begin(), causes.end()));
}

void Training::finish(const std::function<void()>& save_weights) {
  vote_.now();  // The training is done, so it is saved whatever they say.
  try {
    checkpointer_.save(step_, position_);
  } catch (const NumericError&) {
    throw;
  } catch (const Error&) {
    // The weights are smaller, or lie on another disk. No rank may end the job before they are out.
    checkpointer_.release_room();
    save_weights();
    vote_.now();
    throw;
  }
  checkpointer_.release_room();
  save_weights();
  if (const int signal = vote_.now(); signal != 0) {
    throw_for(signal, ", the last");
  }
}

void Training::log_scores(const Json& scores) {
  Json line;
  line["eval"] = scores;
  log_.append(step_, line);
  if (job_.request.eval_every > 0) {
    Json entry;
    entry["step"] = step_;
    entry.update(scores);
    scores_.push_back(entry);
  }
}

}  // namespace millrace::cli
