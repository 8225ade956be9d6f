// GCC 12's LeakSanitizer can misjudge where the thread-local storage of a library that is loaded
// later, such as oneDNN, lies. It then crashes at exit.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" __attribute__((visibility("default"))) const char* __asan_default_options() {
  return "intercept_tls_get_addr=0";
}
