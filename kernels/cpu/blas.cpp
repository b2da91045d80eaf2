#include "kernels/cpu/blas.hpp"

#include <cblas.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string_view>

#include <fmt/core.h>

namespace millrace::cpu {
namespace {

/// Mirrors state that OpenBLAS keeps for the whole process.
struct BlasUsers {
  std::mutex mutex;
  int count = 0;
  int callers_threads = 0;
  std::atomic<int> products = 0;  ///< Under way. Each holds one of OpenBLAS's packing buffers.
  std::atomic<int> touched_buffers = 0;
};

BlasUsers& blas_users() {
  static BlasUsers users;
  return users;
}

/// The serial build hands out its packing buffers without a lock.
bool blas_is_reentrant() {
  return openblas_get_parallel() != OPENBLAS_SEQUENTIAL;
}

/// OpenBLAS falls back to one of these kernels on a processor that is newer than itself.
bool blas_misses_avx2() {
#ifdef __x86_64__
  const std::string_view core = openblas_get_corename();
  return __builtin_cpu_supports("avx2") &&
         (core == "Prescott" || core == "Barcelona" || core == "Nehalem" || core == "Sandybridge");
#else
  return false;
#endif
}

void call_sgemm(const Product& product) {
  const auto narrow = [](std::int64_t size) { return static_cast<blasint>(size); };
  cblas_sgemm(CblasRowMajor, product.left.transposed ? CblasTrans : CblasNoTrans,
              product.right.transposed ? CblasTrans : CblasNoTrans, narrow(product.rows),
              narrow(product.columns), narrow(product.depth), 1, product.left.data,
              narrow(product.left.stride), product.right.data, narrow(product.right.stride),
              product.accumulate ? 1 : 0, product.result, narrow(product.result_stride));
}

/// OpenBLAS's kernels prefetch past what they have packed. While those pages are unmapped each
/// prefetch walks the page tables, which makes narrow products three times as slow in a virtual
/// machine. One wide product maps them.
void touch_packing_buffer() {
  constexpr std::int64_t kRows = 128;
  constexpr std::int64_t kColumns = 800;
  constexpr std::int64_t kDepth = 320;
  const std::unique_ptr<float, void (*)(void*)> zeros(
      static_cast<float*>(std::calloc((kDepth + kRows) * kColumns, sizeof(float))), std::free);
  if (zeros) {
    call_sgemm({kRows,
                kColumns,
                kDepth,
                {zeros.get(), kDepth},
                {zeros.get(), kColumns},
                zeros.get() + kDepth * kColumns,
                kColumns});
  }
}

}  // namespace

void multiply_with_blas(const Product& product) {
  BlasUsers& users = blas_users();
  std::unique_lock lock(users.mutex, std::defer_lock);
  if (!blas_is_reentrant()) {
    lock.lock();
  }
  // Relaxed, so that ThreadSanitizer does not take every product for a synchronisation.
  constexpr auto kOrder = std::memory_order_relaxed;
  if (users.products.fetch_add(1, kOrder) >= users.touched_buffers.load(kOrder)) {
    users.touched_buffers.fetch_add(1, kOrder);
    touch_packing_buffer();
  }
  call_sgemm(product);
  users.products.fetch_sub(1, kOrder);
}

SingleThreadedBlas::SingleThreadedBlas() {
  BlasUsers& users = blas_users();
  const std::lock_guard lock(users.mutex);
  if (users.count++ == 0) {
    users.callers_threads = openblas_get_num_threads();
  }
  openblas_set_num_threads(1);
}

SingleThreadedBlas::~SingleThreadedBlas() {
  BlasUsers& users = blas_users();
  const std::lock_guard lock(users.mutex);
  if (--users.count == 0) {
    openblas_set_num_threads(users.callers_threads);
  }
}

void SingleThreadedBlas::adopt_thread() {
  if (openblas_get_parallel() == OPENBLAS_OPENMP) {
    const std::lock_guard lock(blas_users().mutex);
    openblas_set_num_threads(1);
  }
}

std::string blas_warning() {
  if (!blas_is_reentrant()) {
    return "the serial build of OpenBLAS is not thread-safe, so matrix products will run one at a "
           "time; install its pthread build (Debian and Ubuntu: libopenblas0-pthread)";
  }
  if (blas_misses_avx2()) {
    return fmt::format(
        "OpenBLAS chose its {} kernels, which are several times slower than this processor allows; "
        "set OPENBLAS_CORETYPE=Haswell (SkylakeX with AVX-512) or install a newer OpenBLAS",
        openblas_get_corename());
  }
  return {};
}

}  // namespace millrace::cpu
