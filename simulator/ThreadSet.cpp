#include "ThreadSet.h"

#include <string_view>

namespace tilewright::sim {

nb::object ThreadSet::toThreads(nb::handle other) const {
  struct Entry {
    ThreadSet set;
    int64_t width;
    PyObject *threads;
  };
  static Entry recent[1024];
  int64_t width = integer(ATTR(other, width));
  require(width > 0 && width <= kMaxThreads, "no block is so wide");
  std::string_view bytes(reinterpret_cast<const char *>(warps.data()), width / 8);
  Entry &entry = recent[std::hash<std::string_view>()(bytes) % std::size(recent)];
  if (entry.width == width && entry.set == *this)
    return nb::borrow(entry.threads);
  uint8_t flags[kMaxThreads];
  for (int thread = 0; thread < width; ++thread)
    flags[thread] = has(thread);
  nb::object threads = ATTR(other, subset)(toBits(flags, width));
  nb::object evicted =
      nb::steal(std::exchange(entry, {*this, width, threads.inc_ref().ptr()}).threads);
  return threads;
}

} // namespace tilewright::sim
