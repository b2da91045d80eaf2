// Against the real cuBLAS, which answers these calls with or without a GPU.

#include <cublas_v2.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <millrace/device.hpp>

namespace {
int lookups = 0;
}

// NOLINTBEGIN(readability-identifier-naming): the linker's names.
extern "C" void* __real_dlsym(void* library, const char* name);
extern "C" void* __wrap_dlsym(void* library, const char* name) {
  ++lookups;
  return __real_dlsym(library, name);
}
// NOLINTEND(readability-identifier-naming)

namespace {

bool cublas_is_loaded() {
  return ::dlopen("libcublas.so.13", RTLD_NOW | RTLD_NOLOAD) != nullptr;
}

TEST(CublasLoader, LoadsTheLibraryAtTheFirstCallAndNotForTheCpu) {
  static_cast<void>(millrace::list_devices());
  static_cast<void>(millrace::open_devices("cpu:0"));
  EXPECT_FALSE(cublas_is_loaded());
  EXPECT_STREQ(cublasGetStatusString(CUBLAS_STATUS_ALLOC_FAILED), "the resource allocation failed");
  EXPECT_TRUE(cublas_is_loaded());
  EXPECT_EQ(cublasSetMathMode(nullptr, CUBLAS_DEFAULT_MATH), CUBLAS_STATUS_NOT_INITIALIZED);
  const int before = lookups;
  EXPECT_EQ(cublasSetMathMode(nullptr, CUBLAS_DEFAULT_MATH), CUBLAS_STATUS_NOT_INITIALIZED);
  EXPECT_EQ(lookups, before);
  EXPECT_EQ(cublasSetStream(nullptr, nullptr), CUBLAS_STATUS_NOT_INITIALIZED);
  EXPECT_EQ(lookups, before + 1);
}

}  // namespace
