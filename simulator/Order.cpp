// What a clock knows of an execution of an instruction, and whether two accesses are ordered.

#include "Order.h"

#include <algorithm>
#include <limits>

namespace tilewright::sim {
namespace {

/// The lanes of a warp for which `test` holds.
template <class Test> uint32_t lanesWhere(int warp, Test test) {
  static constexpr auto kBits = [] {
    std::array<uint32_t, kWarpThreads> bits = {};
    for (int lane = 0; lane < kWarpThreads; ++lane)
      bits[lane] = 1u << lane;
    return bits;
  }();
  uint32_t lanes = 0;
  for (int lane = 0; lane < kWarpThreads; ++lane)
    lanes |= -uint32_t(test(warp * kWarpThreads + lane)) & kBits[lane];
  return lanes;
}

/// An `Actor`.
class Actor {
public:
  explicit Actor(nb::handle actor)
      : block(ATTR(actor, block)), threads(ATTR(actor, threads)), members(threads),
        width(integer(ATTR(threads, width))), isCollective(isTrue(ATTR(actor, collective))),
        completion(ATTR(actor, completion)), serial(integer(ATTR(block, serial))),
        time(integer(ATTR(actor, time))) {
    require(width <= kMaxThreads && width % kWarpThreads == 0, "no block is so wide");
    if (nb::object times = completion.is_none() ? nb::none() : ATTR(completion, waits);
        !times.is_none()) {
      Array array = Array::of(times, NPY_INT32);
      require(array.size() == width, "expected a time for each thread");
      waits = array.data<int32_t>();
      waitsOwner = array.object;
    }
  }

  /// The threads of its warps that the clock knows to have reached the instruction, or their
  /// `ends`.
  ThreadSet reached(const Clock &clock, int plane, const int32_t *ends = nullptr) const {
    const ClockNode *leaf = clock.find(serial);
    ThreadSet known;
    if (!leaf || leaf->width != width || !leaf->planes.at(plane))
      return known;
    const int32_t *times = leaf->planes[plane].get(), start = time;
    for (int warp = 0; warp < width / kWarpThreads; ++warp)
      if (members.warps[warp]) {
        uint32_t lanes = ends ? lanesWhere(warp, [=](int at) { return times[at] >= ends[at]; })
                              : lanesWhere(warp, [=](int at) { return times[at] >= start; });
        known.warps[warp] = isCollective && lanes ? ~0u : lanes;
      }
    return known;
  }

  /// The threads whose part the clock knows to be over.
  ThreadSet finished(const Clock &clock, int plane, int donePlane) const {
    if (completion.is_none())
      return reached(clock, plane);
    ThreadSet known = waits ? reached(clock, plane, waits) : ThreadSet();
    if (donePlane != kNoPlane)
      known = known | reached(clock, donePlane);
    for (nb::handle each : nb::list(ATTR(completion, signals))) {
      nb::tuple signal(each);
      if (!clock.knowsPhase(nb::tuple(signal[1]), integer(signal[2])))
        continue;
      bool isAll = nb::handle(signal[0]).is(ATTR(threads, bits));
      known = known | (isAll ? members : ThreadSet(ATTR(threads, subset)(signal[0])));
    }
    return known;
  }

  nb::object bitsOf(const ThreadSet &set) const {
    return ATTR(set == members ? threads : set.toThreads(threads), bits);
  }

  /// Whether a thread knows without being told that its part is over, and has fenced since.
  bool isOverInOwnView(int64_t thread, const int32_t *fences) const {
    if (!members.has(thread) || (!completion.is_none() && !waits))
      return false;
    int32_t end = waits ? waits[thread] : time;
    return fences ? fences[thread] >= end : end < std::numeric_limits<int32_t>::max();
  }

  const nb::object block, threads;
  const ThreadSet members;
  const int width;
  const bool isCollective;

private:
  nb::object completion, waitsOwner;
  uint64_t serial;
  int32_t time;
  const int32_t *waits = nullptr;
};

const int32_t *fencesOf(nb::handle own, int plane, int width) {
  Array rows(nb::borrow(own));
  require(PyArray_TYPE(rows.get()) == NPY_INT32 && PyArray_ISCARRAY_RO(rows.get()) &&
              rows.rank() == 2 && plane < rows.extent(0) && rows.extent(1) == width,
          "expected a row for each plane");
  return plane < 0 ? nullptr : rows.data<int32_t>() + plane * width;
}

/// The rows of an `Access`.
struct Touches {
  explicit Touches(nb::handle access)
      : starts(Array::of(ATTR(access, starts), NPY_INT64)), lanes(ATTR(access, lanes)),
        width(integer(ATTR(access, width))), count(starts.size()) {
    require(lanes.rank() == 2 && lanes.extent(0) == count && lanes.itemBytes() == 8,
            "expected threads for each row");
  }

  /// Whether `test` holds for any thread of a row.
  template <class Test> bool anyLane(int64_t row, int threads, Test test) const {
    for (int64_t i = 0; i < lanes.extent(1); ++i) {
      int64_t lane =
          *reinterpret_cast<int64_t *>(lanes.data() + row * lanes.stride(0) + i * lanes.stride(1));
      require(lane >= 0 && lane < threads, "a thread does not exist");
      if (test(lane))
        return true;
    }
    return false;
  }

  Array starts, lanes;
  int64_t width, count;
};

/// Whether `test` holds for any two rows, one of each, that share a byte.
template <class Test> bool anyOverlap(const Touches &first, const Touches &second, Test test) {
  std::vector<std::pair<int64_t, int64_t>> sorted(second.count);
  for (int64_t row = 0; row < second.count; ++row)
    sorted[row] = {second.starts.data<int64_t>()[row], row};
  if (!std::is_sorted(sorted.begin(), sorted.end()))
    std::sort(sorted.begin(), sorted.end());
  auto at = sorted.begin();
  for (int64_t row = 0; row < first.count; ++row) {
    int64_t start = first.starts.data<int64_t>()[row];
    auto endsBefore = [&](auto other) { return other.first + second.width <= start; };
    // Mostly the search may go on where the last row's ended.
    if ((at != sorted.begin() && !endsBefore(at[-1])) || (at != sorted.end() && endsBefore(*at)))
      at = std::partition_point(sorted.begin(), sorted.end(), endsBefore);
    for (; at != sorted.end() && at->first < start + first.width; ++at)
      if (test(row, at->second))
        return true;
  }
  return false;
}

/// For each thread of `threads`, keeps the earlier of its time and `now`.
void keepEarliest(nb::handle given, nb::handle threads, int32_t now) {
  Array times(nb::borrow(given));
  require(PyArray_TYPE(times.get()) == NPY_INT32 && PyArray_ISCARRAY(times.get()),
          "expected times");
  Members members = membersOf(threads, times.size());
  int32_t *each = times.data<int32_t>();
  for (int i = 0; i < members.count; ++i)
    each[members.index[i]] = std::min(each[members.index[i]], now);
}

} // namespace

Order orderOf(nb::handle earlier, nb::handle later, const Partition &knowledge, int plane,
              int donePlane, nb::handle own, int ownPlane, bool byWarp) {
  Actor first(ATTR(earlier, actor));
  nb::object second = ATTR(later, actor);
  ThreadSet askers(ATTR(second, threads));
  int width = first.width;
  // Later threads, and the earlier ones that they do not know of.
  std::vector<std::pair<ThreadSet, ThreadSet>> lacks;
  for (const Partition::Part &part : knowledge.parts)
    if (ThreadSet holders = part.threads & askers)
      if (ThreadSet missing = first.members - first.finished(*part.clock, plane, donePlane))
        lacks.emplace_back(holders, missing);
  if (lacks.empty())
    return Order::Wholly;
  bool isSameBlock = ATTR(second, block).is(first.block);
  int shift = byWarp || first.isCollective || isTrue(ATTR(second, collective)) ? 5 : 0;
  const int32_t *fences = isSameBlock ? fencesOf(own, ownPlane, width) : nullptr;
  Touches before(earlier), after(later);
  bool hasGap = anyOverlap(before, after, [&](int64_t row, int64_t laterRow) {
    return after.anyLane(laterRow, kMaxThreads, [&](int64_t b) {
      auto lack =
          std::find_if(lacks.begin(), lacks.end(), [&](auto &it) { return it.first.has(b); });
      return lack != lacks.end() && before.anyLane(row, width, [&](int64_t a) {
        return lack->second.has(a) &&
               !(isSameBlock && a >> shift == b >> shift && first.isOverInOwnView(a, fences));
      });
    });
  });
  return hasGap ? Order::Lacking : Order::ByRows;
}

void bindOrder(nb::module_ &module) {
  module.def("is_ordered", [](nb::handle earlier, nb::handle later, const Partition &knowledge,
                              int plane, int donePlane, nb::handle own, int ownPlane, bool byWarp) {
    return orderOf(earlier, later, knowledge, plane, donePlane, own, ownPlane, byWarp) !=
           Order::Lacking;
  });
  module.def("keep_earliest", keepEarliest);
  module.def("issued", [](nb::handle object, const Clock &clock, int plane) {
    Actor actor(object);
    return actor.bitsOf(actor.reached(clock, plane));
  });
  module.def("finished", [](nb::handle object, const Clock &clock, int plane, int donePlane) {
    Actor actor(object);
    return actor.bitsOf(actor.finished(clock, plane, donePlane));
  });
  module.def("finished_in_own_view", [](nb::handle object, nb::handle own, int plane) {
    Actor actor(object);
    const int32_t *fences = fencesOf(own, plane, actor.width);
    ThreadSet known;
    for (int thread = 0; thread < actor.width; ++thread)
      known.warps[thread / kWarpThreads] |= uint32_t(actor.isOverInOwnView(thread, fences))
                                            << thread % kWarpThreads;
    return actor.bitsOf(known);
  });
}

} // namespace tilewright::sim
