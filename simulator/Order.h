// Whether two accesses are ordered.

#pragma once

#include "Partition.h"

namespace tilewright::sim {

constexpr int kNoPlane = -1;

enum class Order {
  Lacking,
  /// Each later thread knows enough of the earlier threads with which it shares a byte.
  ByRows,
  /// Each knows that the whole of the earlier access is over, and so will from now on.
  Wholly,
};

/// `donePlane` is where clocks tell of the end of such work, and `ownPlane` the row of `own` with
/// the fences that a thread needs after its own accesses.
Order orderOf(nb::handle earlier, nb::handle later, const Partition &knowledge, int plane,
              int donePlane, nb::handle own, int ownPlane, bool byWarp = false);

} // namespace tilewright::sim
