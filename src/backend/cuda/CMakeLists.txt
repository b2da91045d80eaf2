# The host code links no vendor library and no kernels, so the simulated GPU can stand in for them.
millrace_library(millrace_cuda
  SOURCES
    autotune_cache.cpp collective.cpp collective_checks.cpp context.cpp conv_graph.cpp conv_plans.cpp
    convolutions.cpp descriptor.cpp device.cpp engine_chooser.cpp engine_trial.cpp fastest.cpp
    gemm.cpp inventory.cpp link.cpp norm_trial.cpp ops.cpp race.cpp sensor.cpp status.cpp
    stream.cpp watchdog.cpp weight_gradients.cpp
  LINKS millrace_core ${CMAKE_DL_LIBS})
target_include_directories(millrace_cuda SYSTEM PRIVATE ${MILLRACE_CUDA_INCLUDE_DIRS})
set_target_properties(millrace_cuda PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

millrace_library(millrace_cublas SOURCES cublas_loader.cpp LINKS ${CMAKE_DL_LIBS})
target_include_directories(millrace_cublas SYSTEM PRIVATE ${MILLRACE_CUDA_INCLUDE_DIRS})
target_compile_definitions(millrace_cublas PRIVATE MILLRACE_CUBLAS_LIBRARY="${CUBLAS_LIBRARY}")

# The static runtime starts without a driver. The host code comes first, for linkers that read each
# archive once.
add_library(millrace_cuda_real INTERFACE)
target_link_libraries(millrace_cuda_real INTERFACE
  millrace_cuda millrace_cuda_kernels millrace_cublas CUDA::cudart_static CUDNN::cudnn NCCL::nccl)
