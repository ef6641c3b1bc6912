// The one exception of the launcher. Python sees it as `tw.LaunchError`.

#pragma once

#include <sstream>
#include <stdexcept>

namespace tilewright {

template <typename... Parts> std::string joined(const Parts &...parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

struct Failure : std::runtime_error {
  template <typename... Parts>
  explicit Failure(const Parts &...parts) : std::runtime_error(joined(parts...)) {}
};

} // namespace tilewright
