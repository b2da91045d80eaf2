#pragma once

#include <millrace/models.hpp>

namespace millrace::nn {

/// Names the output "logits", and adds the loss that the options ask for.
void add_head(Model& model, Value logits, const models::Options& options);

}  // namespace millrace::nn
