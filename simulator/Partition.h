// A block's threads, divided by what they know.

#pragma once

#include "Clock.h"
#include "ThreadSet.h"

namespace tilewright::sim {

/// It never changes. No two parts have equal views.
struct Partition {
  struct Part {
    ThreadSet threads;
    /// A `View`, and its first item.
    nb::object view;
    const Clock *clock;
  };

  void add(const ThreadSet &threads, nb::object view);

  std::vector<Part> parts;
};

} // namespace tilewright::sim
