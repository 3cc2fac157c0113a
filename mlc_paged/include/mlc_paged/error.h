// The error that users can act on. Include <mlc_paged.h>, not this file.
#pragma once

#include <sstream>
#include <stdexcept>

namespace mlc_paged {

// Bad input or an unsuitable machine. The message names the cause and the remedy.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

namespace detail {

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  message.precision(3);
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace detail
}  // namespace mlc_paged
