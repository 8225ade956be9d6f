// A library that is loaded when it is first needed, so that ours loads on machines that lack it.
#pragma once

#include <dlfcn.h>

#include <string>

namespace logitkit {

// It stays loaded, since its threads and handles outlive any call.
class SharedLibrary {
 public:
  // Tries the loader's own search for `name`, and then `folder` if there is one.
  explicit SharedLibrary(const std::string& name, const std::string& folder = "")
      : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ != nullptr || folder.empty()) return;
    handle_ = dlopen((folder + "/" + name).c_str(), RTLD_NOW | RTLD_LOCAL);
  }

  // Null if the library or the function is missing.
  template <class Function>
  Function* find(const char* name) const {
    return handle_ != nullptr ? reinterpret_cast<Function*>(dlsym(handle_, name)) : nullptr;
  }

 private:
  void* handle_;
};

}  // namespace logitkit
