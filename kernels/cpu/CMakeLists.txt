find_package(OpenBLAS REQUIRED)

millrace_library(millrace_cpu_kernels
  SOURCES
    batch_norm.cpp blas.cpp convolution.cpp direct.cpp dropout.cpp elementwise.cpp
    group_norm.cpp grouped.cpp im2col.cpp layout.cpp loss.cpp optimizer.cpp patches.cpp pooling.cpp
    product.cpp team.cpp winograd.cpp winograd_transforms.cpp
  LINKS millrace_core OpenBLAS::OpenBLAS Threads::Threads)

# Kernels are plain loops that the compiler vectorises, so they are optimised in every build type.
# None of these flags changes a value. Without contraction an expression rounds alike wherever it is
# inlined, which lets a backward pass recompute the forward pass's ReLU mask.
target_compile_options(millrace_cpu_kernels PRIVATE
  $<IF:$<CONFIG:Debug>,-O1,-O3>
  -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off -falign-loops=32)
set_source_files_properties(direct.cpp grouped.cpp product.cpp winograd_transforms.cpp PROPERTIES
  COMPILE_OPTIONS -ffp-contract=fast)
# Vectors pass only between inlined functions, so their calling convention does not matter.
target_compile_options(millrace_cpu_kernels PRIVATE -Wno-psabi)
set_target_properties(millrace_cpu_kernels PROPERTIES UNITY_BUILD_BATCH_SIZE 7)
