set(sources
  accumulate.cu add.cu architectures.cu average_pool.cu batch_norm_backward.cu batch_norm_forward.cu
  batch_norm_variants.cu bias.cu convert_input.cu copy_columns.cu dropout.cu fold_norm.cu
  group_norm.cu loss.cu max_pool.cu multiply.cu norm.cu pointwise.cu resample.cu transpose.cu
  trial.cu update.cu upsample.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_property(GLOBAL PROPERTY MILLRACE_KERNEL_SOURCES ${sources})

# nvcc spends most of its time on headers, so it gets all kernels as one translation unit. CMake
# has no unity builds for CUDA before 3.31.
list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE includes)
list(JOIN includes "" includes)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
file(CONFIGURE OUTPUT all_kernels.cu @ONLY
  CONTENT "#define MILLRACE_ARCHITECTURES \"@architectures@\"\n@includes@")

add_library(millrace_cuda_kernels STATIC ${CMAKE_CURRENT_BINARY_DIR}/all_kernels.cu)
target_include_directories(millrace_cuda_kernels
  PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
# The standard is a plain flag because CMake before 3.25.2 does not know that nvcc has C++20.
target_compile_options(millrace_cuda_kernels PRIVATE
  -std=c++20 --expt-relaxed-constexpr --threads=0
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error
  $<$<BOOL:${MILLRACE_WERROR}>:--Werror=all-warnings>)
set_target_properties(millrace_cuda_kernels PROPERTIES
  POSITION_INDEPENDENT_CODE ON CUDA_RUNTIME_LIBRARY None)
