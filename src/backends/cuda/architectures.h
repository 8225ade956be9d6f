// Decides whether a build's kernels run on a GPU. Asking CUDA itself would start a context on each
// GPU that info() looks at, which takes hundreds of megabytes of its memory.
#pragma once

#include <algorithm>
#include <charconv>
#include <string_view>

namespace logitkit::cuda {

inline constexpr int kOldestCapability = 75;

// `architectures` holds the entries of CMAKE_CUDA_ARCHITECTURES, separated by spaces, and
// `capability` is a GPU's number, such as 86. Machine code runs on later GPUs of the same major
// number, and PTX on every later GPU. "-real" is machine code alone and "-virtual" is PTX alone.
// The suffix "a" ties both to one GPU, and "f" ties both to one major number.
inline bool runs_on(std::string_view architectures, int capability) {
  do {
    const std::string_view entry = architectures.substr(0, architectures.find(' '));
    architectures.remove_prefix(std::min(entry.size() + 1, architectures.size()));
    int built = 0;
    const char* const end = entry.data() + entry.size();
    const std::string_view suffix(std::from_chars(entry.data(), end, built).ptr, end);
    // With "OFF" the user gave nvcc the architectures directly, and only a launch can tell.
    if (built == 0) return true;
    const bool same_major = built / 10 == capability / 10;
    const bool is_portable = suffix.empty() || suffix == "-virtual";
    if (suffix.starts_with('a') ? built == capability
                                : built <= capability && (same_major || is_portable)) {
      return true;
    }
  } while (!architectures.empty());
  return false;
}

}  // namespace logitkit::cuda
