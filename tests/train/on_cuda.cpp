namespace millrace::test {

extern const char* const kDeviceKind = "cuda";

}  // namespace millrace::test
