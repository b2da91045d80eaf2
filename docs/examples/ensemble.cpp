// Trains three models at once on the same batches, and scores their averaged prediction.

#include <cstdio>

#include <millrace/millrace.hpp>

namespace mr = millrace;

int main() try {
  constexpr int kMembers = 3;
  const auto data = mr::synthetic_dataset({.image_size = 16, .channels = 1, .classes = 10});
  const mr::Model model = mr::models::mlp(
      {.image_size = 16, .channels = 1, .classes = 10, .input = data->input_options()});

  // A device for each member; with fewer, members share. Member i starts from the seed 7 + i.
  mr::Ensemble ensemble(mr::plan(model, {.batch = 32}),
                        mr::open_devices(mr::default_devices(kMembers)), kMembers,
                        mr::Adam{.lr = 1e-3}, {.seed = 7});
  for (const mr::Batch& batch : mr::Loader(data, {.batch = 32})) {
    ensemble.step(batch);
  }

  mr::Loader rows(data, {.batch = 256, .purpose = mr::Purpose::evaluate});
  const mr::EnsembleEvaluation score = ensemble.evaluate(rows.next());
  double mean_loss = 0;
  for (int i = 0; i < ensemble.size(); ++i) {
    mean_loss += score.members[i].loss / kMembers;
    std::printf("member %d: loss %.3f\n", i, score.members[i].loss);
    ensemble.member(i).save_weights("member" + std::to_string(i) + ".safetensors");
  }
  std::printf("together: loss %.3f, %ld of %ld correct\n", score.average.loss,
              score.average.correct, score.average.total);

  // Cross-entropy is convex, so the average of members that differ beats their mean loss.
  return score.average.loss < mean_loss && score.average.correct > 230 ? 0 : 1;
} catch (const mr::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
