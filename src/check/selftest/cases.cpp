// Sizes lie at 1, at odd numbers, and just past a vector (4 floats, 8 bfloat16), a warp and a
// block. Each table ends with a case that is large enough to be divided among blocks and threads.

#include "check/selftest/cases.hpp"

#include <algorithm>

#include "check/selftest/calls.hpp"
#include "core/pointwise.hpp"

namespace millrace::checks {
namespace {

using core::PassKind;
using Table = std::vector<PrimitiveCases>;

constexpr bool kBoth[] = {false, true};

/// Windows are {height, width, strides, paddings}.
constexpr core::ConvShape kConvShapes[] = {
    {{1, 1, 1, 1}, 1, {1, 1, 1, 1, 0, 0}},    {{2, 5, 7, 1}, 5, {3, 3, 1, 1, 1, 1}},
    {{3, 7, 6, 5}, 3, {3, 2, 2, 1, 0, 1}},    {{2, 6, 9, 9}, 7, {1, 5, 1, 3, 0, 2}},
    {{2, 9, 8, 3}, 4, {2, 2, 3, 4, 0, 0}},     // Strides that skip pixels.
    {{1, 2, 3, 4}, 6, {5, 5, 1, 1, 2, 2}},     // A window larger than the image.
    {{2, 4, 3, 2}, 3, {2, 1, 1, 1, 2, 1}},     // Outputs that see only padding.
    {{3, 4, 4, 6}, 9, {4, 4, 1, 1, 0, 0}},     // One output pixel.
    {{2, 18, 17, 3}, 16, {7, 7, 2, 2, 3, 3}},  // A stem, and the same with padded channels.
    {{2, 18, 17, 8}, 16, {7, 7, 2, 2, 3, 3}}, {{3, 5, 5, 33}, 17, {1, 1, 1, 1, 0, 0}},
    {{2, 7, 8, 16}, 32, {1, 1, 2, 2, 0, 0}},  {{2, 9, 9, 16}, 24, {3, 3, 2, 2, 1, 1}},
    {{2, 3, 3, 64}, 64, {3, 3, 1, 1, 1, 1}},  {{4, 17, 19, 8}, 16, {3, 3, 1, 1, 1, 1}}};

/// Dilations follow the paddings, and the groups come last.
constexpr core::ConvShape kSparseConvShapes[] = {
    {{2, 9, 8, 5}, 7, {3, 3, 1, 1, 2, 2, 2, 2}},
    {{2, 11, 9, 16}, 16, {3, 2, 2, 1, 1, 3, 2, 3}},
    {{2, 5, 6, 6}, 9, {3, 3, 1, 1, 1, 1}, 3},
    {{2, 9, 7, 32}, 32, {3, 3, 2, 2, 1, 1}, 8},
    {{2, 6, 7, 32}, 32, {3, 3, 1, 1, 1, 1}, 4},
    {{2, 4, 5, 64}, 32, {1, 1, 1, 1, 0, 0}, 2},
    {{2, 7, 6, 5}, 10, {3, 3, 1, 1, 1, 1}, 5},  // Depthwise, with two filters for each channel.
    {{2, 7, 9, 11}, 11, {3, 3, 1, 1, 2, 2, 2, 2}, 11},
    {{2, 3, 3, 24}, 24, {7, 7, 1, 1, 3, 3}, 24},
    {{3, 13, 14, 40}, 40, {3, 3, 2, 2, 1, 1}, 40}};

/// cuDNN chooses other engines for a model's large shapes than for small ones. So these are run
/// with every engine that it offers, and together they are offered all that the built-in models
/// use.
constexpr core::ConvShape kShapesForEveryEngine[] = {{{2, 14, 14, 4}, 16, {1, 1, 1, 1, 0, 0}},
                                                     {{2, 14, 14, 4}, 256, {3, 3, 2, 2, 1, 1}},
                                                     {{2, 28, 28, 1}, 16, {3, 3, 1, 1, 1, 1}},
                                                     {{2, 14, 14, 16}, 16, {3, 3, 1, 1, 1, 1}},
                                                     {{1, 14, 14, 64}, 64, {3, 3, 1, 1, 1, 1}}};
/// Blackwell offers one of its engines only for this many rows.
constexpr ConvCase kManyRowsForEveryEngine{
    {{64, 4, 56, 8}, 16, {3, 3, 1, 1, 1, 1}}, PassKind::input_gradient, true};

constexpr core::LinearShape kLinearShapes[] = {{1, 1, 1},   {1, 9, 5},    {7, 1, 3},    {5, 9, 1},
                                               {3, 33, 10}, {8, 128, 16}, {33, 257, 65}};

struct Matrix {
  std::int64_t positions;
  std::int64_t channels;
};

constexpr Matrix kSmallMatrices[] = {{5, 1}, {3, 7}, {33, 4}, {9, 9}, {17, 8}, {35, 33}, {6, 264}};
constexpr Matrix kLargeMatrices[] = {{2049, 1}, {1025, 3}, {257, 24}, {4, 1028},
                                     {3, 2056}, {5, 1025}, {9001, 8}, {1031, 64}};

constexpr std::int64_t kCounts[] = {1, 3, 4, 5, 8, 9, 33, 129, 257, 1025, 2049, 70'003};

constexpr core::PoolShape kPoolShapes[] = {
    {{1, 1, 1, 1}, {1, 1, 1, 1, 0, 0}},
    {{2, 5, 7, 3}, {2, 2, 2, 2, 0, 0}},
    {{2, 7, 6, 9}, {3, 2, 1, 2, 1, 0}},
    {{1, 6, 9, 4}, {2, 5, 2, 1, 1, 2}},
    {{2, 8, 9, 8}, {2, 2, 3, 4, 0, 0}},              // Strides that skip pixels.
    {{1, 2, 2, 5}, {3, 3, 1, 1, 1, 1}},              // A window larger than the image.
    {{2, 6, 8, 8}, {3, 3, 2, 2, 0, 1, 1, 1, 1, 1}},  // Ceil mode.
    {{1, 17, 16, 8}, {16, 16, 1, 1, 0, 0}},          // Winners up to 255.
    {{3, 7, 7, 264}, {7, 7, 7, 7, 0, 0}},            // Global.
    {{2, 3, 5, 33}, {3, 5, 1, 1, 0, 0}},
    {{3, 19, 18, 40}, {3, 3, 2, 2, 1, 1}}};

constexpr core::UpsampleShape kUpsampleShapes[] = {{{1, 1, 1, 1}, 1, 1},
                                                   {{2, 3, 5, 3}, 2, 2},
                                                   {{3, 2, 3, 9}, 3, 1},
                                                   {{1, 5, 2, 4}, 2, 5},
                                                   {{3, 11, 9, 40}, 2, 2}};

constexpr TransposeCase kTransposes[] = {{1, 1, 1},   {3, 1, 7},   {2, 9, 1},   {3, 5, 7},
                                         {1, 32, 32}, {2, 33, 65}, {300, 2, 3}, {17, 49, 64}};

/// {positions, columns, -, source width and offset, -, destination width and offset}.
constexpr core::ColumnCopy kColumnCopies[] = {
    {1, 1, {}, 1, 0, {}, 1, 0},      {7, 3, {}, 3, 0, {}, 8, 5},
    {7, 3, {}, 9, 2, {}, 3, 0},      {33, 8, {}, 24, 8, {}, 16, 8},
    {33, 8, {}, 24, 4, {}, 16, 8},   {33, 8, {}, 16, 8, {}, 24, 1},
    {9, 8, {}, 17, 8, {}, 16, 0},    {9, 8, {}, 16, 0, {}, 19, 8},
    {9, 7, {}, 16, 8, {}, 16, 0},    {2, 1025, {}, 1025, 0, {}, 1030, 3},
    {1100, 40, {}, 40, 0, {}, 48, 8}};

void put(Table& table, const std::string& name, const Case& entry) {
  const auto found = std::find_if(table.begin(), table.end(),
                                  [&](const PrimitiveCases& known) { return known.name == name; });
  (found == table.end() ? table.emplace_back(PrimitiveCases{name, {}}) : *found)
      .cases.push_back(entry);
}

std::string direction(const char* stem, bool backward) {
  return stem + std::string(backward ? "_backward" : "_forward");
}

void put_products(Table& table) {
  const std::pair<PassKind, std::string> passes[] = {
      {PassKind::forward, "forward"},
      {PassKind::input_gradient, "input_gradient"},
      {PassKind::weight_gradient, "weight_gradient"}};
  for (const auto& [pass, name] : passes) {
    for (const core::ConvShape& shape : kShapesForEveryEngine) {
      put(table, "conv_" + name, ConvCase{shape, pass, true});
    }
    if (pass == kManyRowsForEveryEngine.pass) {
      put(table, "conv_" + name, kManyRowsForEveryEngine);
    }
    for (const core::ConvShape& shape : kSparseConvShapes) {
      put(table, "conv_" + name, ConvCase{shape, pass});
    }
    for (const core::ConvShape& shape : kConvShapes) {
      put(table, "conv_" + name, ConvCase{shape, pass});
    }
  }
  for (const auto& [pass, name] : passes) {
    for (const core::LinearShape& shape : kLinearShapes) {
      put(table, "linear_" + name, LinearCase{shape, pass});
    }
  }
}

void put_bias(Table& table, const Matrix& size) {
  put(table, "add_bias", BiasCase{size.positions, size.channels, false});
  put(table, "bias_gradient", BiasCase{size.positions, size.channels, true});
}

void put_norms(Table& table, const Matrix& size, bool relu, bool residual) {
  for (const Mode mode : {Mode::train, Mode::recompute, Mode::evaluate}) {
    put(table, "batch_norm_forward",
        NormForwardCase{size.positions, size.channels, mode, relu, residual});
  }
  for (const bool two_terms : kBoth) {
    put(table, "batch_norm_backward",
        NormBackwardCase{size.positions, size.channels, relu, residual, two_terms});
  }
}

void put_column_statistics(Table& table) {
  put_bias(table, {1, 1});
  for (const Matrix& size : kSmallMatrices) {
    put_bias(table, size);
    for (const bool relu : kBoth) {
      put_norms(table, size, relu, false);
      put_norms(table, size, relu, true);
    }
  }
  put(table, "batch_norm_forward", NormForwardCase{1, 5, Mode::evaluate});
  put(table, "batch_norm_forward", NormForwardCase{2, 5, Mode::train});
  for (const Matrix& size : {Matrix{33, 5}, Matrix{4099, 8}}) {
    put(table, "batch_norm_forward",
        NormForwardCase{.positions = size.positions, .channels = size.channels, .input_mean = 1e3});
  }
  for (const Matrix& size : {Matrix{8, 5}, Matrix{40, 72}}) {
    // A short last run, a replica's part in a sum of running statistics, and runs that span ranks.
    for (const core::Runs& runs : {core::Runs{7, 3}, core::Runs{4, 2, 0, 1, true, 3},
                                   core::Runs{7, 7, 0, 3}, core::Runs{11, 3, 0, 3}}) {
      const bool residual = runs.length == 3;
      put(table, "batch_norm_forward",
          NormForwardCase{size.positions, size.channels, Mode::train, true, residual, 0.5, runs});
      put(table, "batch_norm_backward",
          NormBackwardCase{size.positions, size.channels, true, residual, residual, runs});
    }
    put(table, "batch_norm_forward",
        NormForwardCase{size.positions, size.channels, Mode::evaluate, true, false, 0.5, {}, true});
    put(table, "batch_norm_backward",
        NormBackwardCase{size.positions, size.channels, true, false, false, {}, true});
  }
  bool residual = false;
  for (const Matrix& size : kLargeMatrices) {
    put_bias(table, size);
    put(table, "batch_norm_forward",
        NormForwardCase{size.positions, size.channels, Mode::train, true, residual});
    put(table, "batch_norm_backward",
        NormBackwardCase{size.positions, size.channels, true, residual, residual});
    residual = !residual;
  }
}

void put_fused_norm(Table& table, const Matrix& size, const core::Runs& runs, NormExtras extras) {
  const bool residual = !extras.pools() && extras.function == Activation::relu;
  for (const Mode mode : {Mode::train, Mode::evaluate}) {
    const core::Runs own = mode == Mode::train ? runs : core::Runs{runs.rows, runs.rows};
    put(table, "fused_norm_forward",
        NormForwardCase{size.positions, size.channels, mode, true, residual, 0.5, own, false,
                        extras});
  }
  put(table, "fused_norm_backward",
      NormBackwardCase{size.positions, size.channels, true, residual, true, runs, false, extras});
}

void put_fused_norms(Table& table) {
  using enum core::NormVariant;
  for (const core::NormVariant variant : {two_launches, one_launch, by_spans}) {
    put_fused_norm(table, {700, 72}, {}, {.variant = variant});
    put_fused_norm(table, {550, 40}, {}, {.shortcut = true, .variant = variant});
    put_fused_norm(table, {17 * 18, 40}, {2, 2},
                   {.pool = {{1, 17, 18, 40}, {3, 3, 2, 2, 1, 1}}, .variant = variant});
  }
  put_fused_norm(table, {9, 35}, {5, 2}, {.shortcut = true});
  for (int i = 1; i < core::kActivations; ++i) {
    put_fused_norm(table, {33, 7 + i % 2}, {3, 2}, {.function = static_cast<Activation>(i)});
  }
  for (const core::NormVariant variant : {two_launches, one_launch, by_spans}) {
    put_fused_norm(table, {550, 40}, {}, {.variant = variant, .function = Activation::silu});
  }
  put(table, "fused_norm_backward",
      NormBackwardCase{33, 8, false, true, false, {}, true, {.shortcut = true}});
  for (const core::PoolShape& pool : {core::PoolShape{{1, 5, 7, 3}, {2, 2, 2, 2, 0, 0}},
                                      core::PoolShape{{1, 7, 6, 36}, {3, 2, 2, 1, 1, 0}},
                                      core::PoolShape{{1, 8, 9, 8}, {2, 2, 3, 4, 0, 0}}}) {
    put_fused_norm(table, {pool.input.pixels(), pool.input.channels}, {5, 2}, {.pool = pool});
  }
}

/// The first is too small to gain from folding.
void put_normalised_convs(Table& table) {
  for (const core::ConvShape& shape : {core::ConvShape{{2, 3, 3, 16}, 8, {3, 3, 1, 1, 1, 1}},
                                       core::ConvShape{{2, 9, 8, 3}, 5, {3, 3, 1, 1, 1, 1}},
                                       core::ConvShape{{2, 14, 14, 16}, 32, {3, 3, 1, 1, 1, 1}},
                                       core::ConvShape{{2, 14, 14, 64}, 64, {}}}) {
    for (const bool residual : kBoth) {
      put(table, "normalised_conv", NormalisedConvCase{shape, true, residual});
    }
    put(table, "normalised_conv", NormalisedConvCase{shape});
  }
}

/// Two images, and the weights of a 7x7 stem at stride 2.
void put_folding(Table& table) {
  for (const core::Folding& image :
       {core::Folding{18, 17, 3, 2, 2, 3, 3, 12, 12, 4},
        core::Folding{4, 5, 1, 1, 2, 1, 0, 6, 3, 3}, core::Folding{7, 7, 8, 2, 2, 0, 0, 4, 4, 4}}) {
    const core::ImageShape y = image.folded(3);
    for (const DType dtype : {DType::uint8, DType::float32}) {
      put(table, "convert_input",
          core::InputConversion{.positions = y.pixels(),
                                .channels = image.channels,
                                .padded_channels = y.channels,
                                .dtype = dtype,
                                .per_channel = image.channels == 3,
                                .scale = {0.5F, 0.25F, 2},
                                .shift = {1, -2, 3},
                                .folding = image});
    }
  }
  put(table, "conv_weight_gradient",
      ConvCase{{{2, 12, 12, 16}, 16, {4, 4}},
               PassKind::weight_gradient,
               false,
               {7, 7, 8, 2, 2, 0, 0, 4, 4, 4}});
}

void put_sums(Table& table) {
  for (const std::int64_t count : kCounts) {
    for (const bool two_terms : kBoth) {
      put(table, "add", SumCase{count, two_terms, false});
      put(table, "add", SumCase{count, two_terms, true});
      put(table, "relu_backward", SumCase{count, two_terms, true, true});
    }
  }
}

void put_pointwise(Table& table) {
  for (const std::int64_t count : {7, 264, 9001}) {
    for (int i = 1; i < core::kActivations; ++i) {
      for (const int terms : {0, 1 + i % 2}) {
        put(table, direction("pointwise", terms > 0),
            PointwiseCase{count, static_cast<Activation>(i), terms});
      }
    }
  }
}

void put_groups(Table& table) {
  constexpr core::GroupShape kShapes[] = {{2, 1, 5, 1},    {3, 7, 9, 3},    {2, 33, 8, 8},
                                          {70, 1, 96, 1},  {3, 1, 1028, 1}, {2, 5, 264, 2},
                                          {2, 300, 32, 4}, {5, 401, 40, 5}};
  put(table, "group_norm_forward", GroupNormCase{{2, 33, 16, 2}, true, false, 1e3});
  for (const core::GroupShape& shape : kShapes) {
    for (const Factor factor : {Factor::element, Factor::sample, Factor::channel}) {
      put(table, "multiply", FactorCase{shape, factor});
    }
    for (const Factor factor : {Factor::sample, Factor::channel, Factor::channel_of_normalised}) {
      put(table, "product_sums", FactorCase{shape, factor, true});
    }
    for (const bool affine : kBoth) {
      for (const bool backward : kBoth) {
        put(table, direction("group_norm", backward), GroupNormCase{shape, affine, backward});
      }
    }
  }
}

void put_axis_maps(Table& table) {
  // Padding and cropping; nearest; bilinear with aligned corners, to one pixel, down and up.
  constexpr core::Resample kMaps[] = {
      {2, 3, {4, 7, 1, -2}, {6, 3, 1, 1}},
      {2, 8, {5, 12, 5, 0, 12}, {7, 3, 7, 0, 3}},
      {1, 5, {4, 9, 3, 0, 8, true}, {3, 1, 2, 0, 1, true}},
      {2, 8, {9, 4, 18, 5, 8, true}, {1, 3, 2, -2, 6, true}},
      {3, 40, {12, 25, 24, -13, 50, true}, {6, 12, 12, -6, 24, true}}};
  for (core::Resample entry : kMaps) {
    for (const bool backward : kBoth) {
      entry.backward = backward;
      put(table, direction("resample", backward), entry);
    }
  }
}

void put_resampling(Table& table) {
  for (const core::PoolShape& shape : kPoolShapes) {
    put(table, "max_pool_forward", PoolCase{.shape = shape, .maximum = true, .ties = true});
    for (const bool maximum : kBoth) {
      const char* stem = maximum ? "max_pool" : "average_pool";
      put(table, direction(stem, false), PoolCase{shape, maximum});
      put(table, direction(stem, true), PoolCase{shape, maximum, true, false});
      put(table, direction(stem, true), PoolCase{shape, maximum, true, true});
    }
  }
  for (const bool backward : kBoth) {
    const core::PoolShape beyond_a_byte{{2, 23, 19, 8}, {23, 19, 1, 1, 0, 0}};
    put(table, direction("average_pool", backward), PoolCase{beyond_a_byte, false, backward});
    for (const core::UpsampleShape& shape : kUpsampleShapes) {
      put(table, direction("upsample", backward), UpsampleCase{shape, backward});
    }
  }
}

void put_movement(Table& table) {
  for (const TransposeCase& entry : kTransposes) {
    put(table, "transpose", entry);
  }
  for (const core::ColumnCopy& entry : kColumnCopies) {
    put(table, "copy_columns", entry);
  }
  // {positions, channels, padded channels}.
  const core::InputConversion sizes[] = {{1, 1, 1},   {33, 1, 8},  {5, 3, 3},
                                         {257, 3, 4}, {9, 8, 8},   {7, 5, 8},
                                         {3, 13, 13}, {9, 13, 16}, {4101, 3, 8}};
  for (core::InputConversion entry : sizes) {
    for (int c = 0; c < core::kMaxNormalisedChannels; ++c) {
      entry.scale[c] = static_cast<float>(c + 3) / 255;
      entry.shift[c] = 0.25F - static_cast<float>(c) / 3;
    }
    for (const DType dtype : {DType::uint8, DType::float32}) {
      entry.dtype = dtype;
      entry.per_channel = false;
      put(table, "convert_input", entry);
      if (entry.channels <= core::kMaxNormalisedChannels) {
        entry.per_channel = true;
        put(table, "convert_input", entry);
      }
    }
  }
}

void put_dropout(Table& table) {
  const Matrix sizes[] = {{1, 1}, {3, 7}, {5, 8}, {2, 1025}, {257, 3}, {33, 1032}};
  for (const Matrix& size : sizes) {
    for (const float probability : {0.0F, 0.3F}) {
      for (const bool backward : kBoth) {
        put(table, direction("dropout", backward),
            DropoutCase{size.positions, size.channels, probability, backward});
      }
    }
  }
}

void put_losses(Table& table) {
  // {rows, positions, outputs}.
  const LossCase sizes[] = {{1, 1, 1},   {3, 1, 2},    {9, 1, 10},   {5, 1, 33},
                            {2, 1, 257}, {65, 1, 4},   {3, 33, 1},   {3, 35, 3},
                            {2, 9, 40},  {2, 1025, 5}, {17, 1, 1000}};
  for (LossCase entry : sizes) {
    for (const LossKind kind :
         {LossKind::cross_entropy, LossKind::mse_on_labels, LossKind::mse_on_targets}) {
      for (const bool ties : kBoth) {
        entry.kind = kind;
        entry.ties = ties;
        put(table, kind == LossKind::cross_entropy ? "cross_entropy" : "mse", entry);
      }
    }
    entry.kind = LossKind::cross_entropy;
    entry.ties = false;
    entry.smoothing = 0.125F;
    put(table, "cross_entropy", entry);
    entry.ignored_label = entry.rows % 2 == 0 ? -100 : 1;  // No class, or one of them.
    put(table, "cross_entropy", entry);
  }
}

void put_optimizers(Table& table) {
  // The gaps stand for padding and for frozen parameters.
  const std::vector<core::ParameterSlice> slices{
      {0, 4, 0},
      {128, 132, 1, 2},
      {512, core::kSliceElements, 2},
      {512 + core::kSliceElements, 1028, 2},
      {9856, 36, core::kMaxParameterGroups - 2, core::kMaxCohorts - 1}};
  // More than a GPU's grid has blocks, so some blocks take a second slice, as in any large model.
  std::vector<core::ParameterSlice> many(700);
  for (int i = 0; i < std::ssize(many); ++i) {
    many[i] = {std::int64_t{i} * 8, 8, static_cast<std::int16_t>(i % 7)};
  }
  put(table, "slice_squares", SquaresCase{{{0, 4, 0}}});
  put(table, "slice_squares", SquaresCase{many});
  put(table, "slice_squares", SquaresCase{slices});
  for (const std::int64_t count : {1, 3, 33, 257, 1025, 7001}) {
    put(table, "sum", TotalCase{count});
  }
  using Kind = core::OptimizerKind;
  put(table, "update", UpdateCase{many, Kind::adam, 0.8});
  const std::pair<Kind, double> optimizers[] = {
      {Kind::sgd, 0}, {Kind::sgd, 0.9}, {Kind::adam, 0.8}, {Kind::adamw, 0.8}};
  for (const auto& [kind, beta1] : optimizers) {
    put(table, "update", UpdateCase{{{0, 4, core::kMaxParameterGroups - 1}}, kind, beta1});
    // The gradients' norm is about 30: no clipping, a bound that is not met, and one that is.
    for (const double max_norm : {0, 1000, 10}) {
      put(table, "update", UpdateCase{slices, kind, beta1, 0.05, max_norm});
    }
  }
}

}  // namespace

std::vector<PrimitiveCases> primitives() {
  Table table;
  put_products(table);
  put_column_statistics(table);
  put_fused_norms(table);
  put_normalised_convs(table);
  put_folding(table);
  put_sums(table);
  put_pointwise(table);
  put_groups(table);
  put_axis_maps(table);
  put_resampling(table);
  put_movement(table);
  put_dropout(table);
  put_losses(table);
  put_optimizers(table);
  return table;
}

Call make_call(const Case& any, Precision precision) {
  Call call{.precision = precision};
  std::visit([&](const auto& entry) { fill(call, entry); }, any);
  return call;
}

}  // namespace millrace::checks
