namespace millrace::test {

extern const char* const kDeviceKind = "cpu";

}  // namespace millrace::test
