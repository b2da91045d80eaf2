// A libcuda.so.1 that accepts compiled kernels. With it the real cuDNN finishes the plans of
// engines that it compiles at run time, such as those for depthwise convolutions. Without it they
// fail, and a slower engine is planned than a GPU would get.

namespace {

int accept(void** handle) {
  static char token = 0;
  *handle = &token;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int cuLibraryLoadData(void** library) {
  return accept(library);
}
extern "C" int cuLibraryGetKernel(void** kernel) {
  return accept(kernel);
}
extern "C" int cuLibraryUnload(void* /*library*/) {
  return 0;
}
// NOLINTEND(readability-identifier-naming)
