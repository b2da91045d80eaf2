// What `millrace train` does: it resumes, scores along the way, keeps checkpoints and stops cleanly
// on a signal, in one process or under mpirun. Start it again with the same words to continue.
//
//   train DATA STEPS        for example: train /usr/share/datasets/fashion-mnist 2000

#include <atomic>
#include <csignal>
#include <cstdio>
#include <string>

#include <millrace/millrace.hpp>
namespace mr = millrace;

static std::atomic<int> signal_seen = 0;

int main(int argc, char** argv) try {
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) {
    std::signal(signal, [](int number) { signal_seen = number; });
  }
  const mr::Processes processes = mr::Processes::from_launcher();
  const auto say = [&](const std::string& line) {
    if (processes.rank() == 0) {
      std::puts(line.c_str());
    }
  };

  // The model takes its sizes from the data, and spare GPUs become replicas.
  const mr::Classifier cnn = mr::open_classifier(
      {.model = {.name = "cnn"}, .data = argc > 1 ? argv[1] : "synthetic", .resume = "run.ckpt"});
  const mr::Placement placement = mr::place(cnn.model, {.batch = 128}, {.processes = processes});
  mr::Trainer trainer(mr::plan(cnn.model, placement.plan), placement.devices.value(),
                      mr::AdamW{.lr = 1e-3}, {.on_warning = say, .processes = processes});

  const mr::TrainingResult result = mr::train(
      trainer, cnn.data,
      {.steps = argc > 2 ? std::stoll(argv[2]) : 20,
       .cosine_decay = true,
       .resume = "run.ckpt",
       .checkpoint = "run.ckpt",
       .checkpoint_every = 500,
       .save = "cnn.safetensors",
       .metadata = mr::to_metadata(cnn.description),  // So that `millrace eval` knows the model.
       .eval_every = cnn.data.test ? 500 : 0,
       .should_stop = [] { return signal_seen.load(); },
       .on_scores = [&](std::int64_t /*step*/, const mr::Scores& now) { say(mr::to_json(now)); },
       .on_note = say});
  if (result.scores) {
    say("test accuracy " + std::to_string(result.scores->accuracy()));
  }
  return result.stopped_by == 0 ? 0 : 128 + result.stopped_by;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
