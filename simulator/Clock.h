// Vector clocks, as persistent maps from blocks to what is known of their threads and barriers.
//
// When every block of a grid acquires and releases one address, each clock has an entry for every
// block before it. Clocks share all that they have in common, so such a step costs only its change.

#pragma once

#include "Objects.h"

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace tilewright::sim {

/// A time for each thread of a block. Null stands for zeros.
using Times = std::shared_ptr<const int32_t[]>;

/// A node of a Patricia tree over the serial numbers of blocks. It never changes its meaning.
struct ClockNode {
  using Pointer = std::shared_ptr<const ClockNode>;

  /// The serial number, or the bits above `branch` that all below this node have in common.
  uint64_t prefix = 0;
  /// The bit in which the children differ, or zero in a leaf.
  uint64_t branch = 0;
  Pointer children[2];

  /// Zero if only barriers are known.
  int width = 0;
  std::vector<Times> planes;
  /// When each barrier last completed, in the order of their names.
  std::vector<std::pair<int64_t, int32_t>> phases;

  // Earlier results, by which work on shared subtrees is done once.
  uint64_t id;
  mutable std::vector<std::pair<std::string, Pointer>> rearranged;
  mutable std::array<std::pair<uint64_t, std::weak_ptr<const ClockNode>>, 4> joined;
  mutable unsigned joins = 0;
};

/// Gives one of the two itself if it covers the other.
ClockNode::Pointer join(const ClockNode::Pointer &a, const ClockNode::Pointer &b);
ClockNode::Pointer rearrange(const ClockNode::Pointer &node, const std::string &sources);

struct Clock {
  static Clock of(uint64_t serial, nb::handle threads, int32_t time, uint32_t reached,
                  nb::handle own, uint32_t kept);

  /// What is known of a block, if anything.
  const ClockNode *find(uint64_t serial) const;
  bool knowsPhase(nb::tuple barrier, int64_t time) const;

  ClockNode::Pointer root;
};

} // namespace tilewright::sim
