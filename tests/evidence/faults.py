"""Mistakes that CUDA code is prone to, each with the test that must catch it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    name: str
    file: str
    old: str  # Occurs once in the file.
    new: str
    test: tuple[str, str]  # The program, and its --gtest_filter.
    unit: str = ""  # For a header, the source that is compiled with it.


def simulated(name: str) -> tuple[str, str]:
    return "simulated_test", f"Simulated.{name}"


def backend(name: str) -> tuple[str, str]:
    return "backend_suite_simgpu", f"Backend.{name}"


def cuda(name: str) -> tuple[str, str]:
    return "cuda_backend_tests", name


def primitive(name: str) -> tuple[str, str]:
    return "backend_suite_simgpu", f"Ops/Primitive.MatchesTheFloat64Reference/{name}"


EXECUTOR = "src/runtime/executor.cpp"
GRAPHS = "src/runtime/graph_launcher.cpp"
EAGER = "src/runtime/eager_launcher.cpp"
CUDA = "src/backend/cuda"
STEADY_STEP = simulated("ASteadyStepAllocatesNothingAndNeverWaitsForItself")
WARM_UP = simulated("EveryKernelHasRunBeforeTheFirstCollectiveAndThatBeforeAStep")
ALL_REDUCE = backend("AllReduceGivesEveryRankTheSameSum")
H100_ENGINES = ("cuda_backend_tests", "*ExistForEveryPassAndAreDeterministic/*h100*")

RUNTIME_FAULTS = (
    Fault(
        "dropped_wait",
        EXECUTOR,
        "if (recorded_[command.event]) {",
        "if (recorded_[command.event] && command.stream % planning::kLanes == 0) {",
        simulated("FiftyRandomOrdersGiveTheSameBits"),
    ),
    Fault(
        "pinned_block_reused_early",
        EXECUTOR,
        "wait(block.user);",
        "",
        simulated("NoBatchIsOverwrittenWhileItsCopyIsDelayed"),
    ),
    Fault(
        "pageable_copy",
        EXECUTOR,
        "resources_.first_device().allocate_pinned(host_bytes)",
        "core::Memory(new std::byte[host_bytes], [](std::byte* data) { delete[] data; })",
        STEADY_STEP,
    ),
    Fault(
        "allocation_in_a_step",
        EXECUTOR,
        "++track.runs;",
        "++track.runs; const core::Memory scratch = resources_.device(0).allocate(256);",
        STEADY_STEP,
    ),
    Fault(
        "everything_serialised",
        EXECUTOR,
        "launcher_.launch(segment, position);",
        "launcher_.launch(segment, position); stream.synchronize();",
        simulated("TheCriticalPathIsThePipelinesIdealOne"),
    ),
    Fault(
        # The scalars never pass through a capture, so this stands in for one that froze them.
        "learning_rate_frozen_in_graphs",
        "src/train/trainer.cpp",
        "options.rate_schedule, outcome->index)",
        "options.rate_schedule, options.graphs ? 1 : outcome->index)",
        ("runtime_suite_simgpu", "Training.GraphsFollowAChangingLearningRate"),
    ),
    Fault(
        "addresses_frozen_in_graphs",
        GRAPHS,
        "command.phase, command.slot_pair.slot,",
        "command.phase, 0,",
        ("runtime_suite_simgpu", "*.UnevenMicroBatchesOnThreeStagesGiveTheOneDeviceGradients"),
    ),
    Fault("no_warm_up", GRAPHS, "warm_up(samples);", "", WARM_UP),
    Fault(
        "overrun_inside_the_arena",
        EAGER,
        "Add{pass_.rows * element_count(node.shape()),",
        "Add{(pass_.rows + 1) * element_count(node.shape()),",
        simulated("CommandsTouchOnlyTheirDeclaredRangesAndNoDeadTensor"),
    ),
    Fault(
        "stale_bf16_weights",
        EAGER,
        ".rounded_weights = rounded == nullptr",
        ".rounded_weights = true",
        simulated("ReducedPrecisionsFollowFp32OnFashionMnist"),
    ),
)

BACKEND_FAULTS = (
    Fault(
        "wrong_current_device",
        f"{CUDA}/context.cpp",
        "previous_ != context.handle_",
        "previous_ == nullptr",
        ALL_REDUCE,
    ),
    Fault(
        "stream_zero",
        f"{CUDA}/stream.cpp",
        "cudaMemsetAsync(destination, 0, bytes, stream_.get())",
        "cudaMemsetAsync(destination, 0, bytes, nullptr)",
        backend("CopiesAndFillsTouchOnlyTheirBytes"),
    ),
    Fault(
        "swapped_leading_dimension",
        f"{CUDA}/gemm.cpp",
        "{second, shape.inputs, CUBLAS_OP_T}",
        "{second, shape.outputs, CUBLAS_OP_T}",
        primitive("linear_forward"),
    ),
    Fault(
        "partial_sums_in_bf16",
        f"{CUDA}/gemm.cpp",
        "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION",
        "CUBLAS_DEFAULT_MATH",
        primitive("linear_forward"),
    ),
    Fault(
        "ungrouped_collective",
        f"{CUDA}/collective.cpp",
        "return ncclAllReduce(",
        "ncclGroupEnd(); const std::shared_ptr<void> regroup(nullptr, [](void*) { "
        "ncclGroupStart(); }); return ncclAllReduce(",
        ALL_REDUCE,
    ),
    Fault(
        "nccl_count_in_bytes",
        f"{CUDA}/collective.cpp",
        "count, ncclFloat32",
        "count * sizeof(float), ncclFloat32",
        ALL_REDUCE,
    ),
    Fault(
        "global_capture_mode",
        f"{CUDA}/stream.cpp",
        "cudaStreamCaptureModeThreadLocal",
        "cudaStreamCaptureModeGlobal",
        cuda("Guest.AnotherThreadMayAllocateDuringACapture"),
    ),
    Fault(
        "priorities_reversed",
        f"{CUDA}/stream.cpp",
        "? least : greatest",
        "? greatest : least",
        cuda("Guest.CopiesAndCollectivesGoBeforeCompute"),
    ),
    Fault(
        "event_before_nccl_has_enqueued",
        f"{CUDA}/collective.cpp",
        "in_progress(call.name); ++polls",
        "parts.empty() && in_progress(call.name); ++polls",
        ALL_REDUCE,
    ),
    Fault(
        "branch_never_joined",
        f"{CUDA}/weight_gradients.cpp",
        "  join();\n  if (!overlapping_",
        "  if (!overlapping_",
        simulated("WeightGradientsRunBesideTheNextKernelsWithoutARace"),
    ),
    Fault(
        "nondeterministic_engine",
        f"{CUDA}/engine_chooser.cpp",
        "note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||",
        "",
        H100_ENGINES,
    ),
    Fault(
        "tf32_engine_in_fp32",
        f"{CUDA}/engine_chooser.cpp",
        "is_acceptable(notes, precision)",
        "is_acceptable(notes, Precision::tf32)",
        primitive("conv_forward"),
    ),
)

KERNEL_FAULTS = (
    Fault(
        "dropped_barrier_before_a_read",
        "kernels/cuda/columns.cuh",
        "__syncthreads();\n    Value result{};",
        "Value result{};",
        primitive("bias_gradient"),
        unit="kernels/cuda/bias.cu",
    ),
    Fault(
        "dropped_barrier_before_a_write",
        "kernels/cuda/grid.cuh",
        "__shared__ Storage shared;\n  __syncthreads();",
        "__shared__ Storage shared;",
        primitive("update"),
        unit="kernels/cuda/update.cu",
    ),
    Fault(
        # Without the cast, the compiler refuses it.
        "offset_in_an_int",
        "kernels/cuda/columns.cuh",
        "return position * columns.channels + channel;",
        "return static_cast<int>(position * columns.channels + channel);",
        cuda("HugeTensors.NormsAndBiasesReachTheirEnds"),
        unit="kernels/cuda/batch_norm_forward.cu",
    ),
    Fault(
        "tail_off_by_one",
        "kernels/cuda/elementwise.cuh",
        "tail < count",
        "tail <= count",
        primitive("add"),
        unit="kernels/cuda/add.cu",
    ),
)

FAULTS = RUNTIME_FAULTS + BACKEND_FAULTS + KERNEL_FAULTS
