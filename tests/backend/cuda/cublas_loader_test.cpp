// Against the real cuBLAS, which answers these calls with or without a GPU.

#include <cublas_v2.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <millrace/device.hpp>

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
}

}  // namespace
