// Sets of a block's threads, with a bit for each.

#pragma once

#include "Objects.h"

#include <array>

namespace tilewright::sim {

struct ThreadSet {
  ThreadSet() = default;

  /// That of a `Threads`.
  explicit ThreadSet(nb::handle threads) {
    nb::bytes packed(ATTR(threads, packed));
    require(packed.size() <= sizeof warps, "no block is so wide");
    std::memcpy(warps.data(), packed.c_str(), packed.size());
  }

  /// The `Threads` with these members, in the block that `other` is of.
  nb::object toThreads(nb::handle other) const;

  ThreadSet operator&(const ThreadSet &other) const {
    return combined(other, [](uint32_t a, uint32_t b) { return a & b; });
  }
  ThreadSet operator|(const ThreadSet &other) const {
    return combined(other, [](uint32_t a, uint32_t b) { return a | b; });
  }
  ThreadSet operator-(const ThreadSet &other) const {
    return combined(other, [](uint32_t a, uint32_t b) { return a & ~b; });
  }
  bool operator==(const ThreadSet &other) const { return warps == other.warps; }

  explicit operator bool() const {
    uint32_t any = 0;
    for (uint32_t lanes : warps)
      any |= lanes;
    return any;
  }

  bool has(int64_t thread) const {
    return warps[thread / kWarpThreads] >> thread % kWarpThreads & 1;
  }

  /// The lanes of each warp.
  std::array<uint32_t, kMaxThreads / kWarpThreads> warps = {};

private:
  template <class Function> ThreadSet combined(const ThreadSet &other, Function function) const {
    ThreadSet result;
    for (size_t i = 0; i < warps.size(); ++i)
      result.warps[i] = function(warps[i], other.warps[i]);
    return result;
  }
};

} // namespace tilewright::sim
