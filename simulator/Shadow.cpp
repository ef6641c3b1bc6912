// For each byte of a memory, the accesses that a later one could race with.
//
// Bytes with the same past share one history. A page exists once it is touched. Each of its cells
// covers as many bytes as every access so far has treated alike, and is split when one does not.

#include "Order.h"

#include <algorithm>
#include <memory>
#include <unordered_map>

namespace tilewright::sim {
namespace {

constexpr int kPageShift = 12;
constexpr int64_t kPageBytes = 1 << kPageShift;
constexpr size_t kMaxRepeatDistance = 32;

/// An `Access`.
struct Record {
  nb::object access, actor, block;
  /// The last search that met it.
  uint64_t seen = 0;
  /// The threads of its block that know it to be over: at all, and for the async proxy too.
  std::unique_ptr<std::array<ThreadSet, 2>> settledFor;
};

/// What a block knows as it makes an access, by which most rivals need no further look.
class Filter {
public:
  /// `given` is None, or holds the knowledge, `own`, a plane and a proxy's plane or none.
  Filter(const Record &later, nb::handle given) : later(later), given(given) {}

  /// Whether an access of the same block is ordered, and fenced unless it used the async proxy.
  bool settles(Record &earlier) {
    if (given.is_none() || !earlier.block.is(later.block))
      return false;
    if (earlier.actor.is(later.actor))
      return true;
    if (!knowledge) {
      nb::tuple items(given);
      knowledge = &nb::cast<const Partition &>(items[0]);
      own = items[1];
      plane = integer(items[2]);
      proxyPlane = integer(items[3]);
      threads = ThreadSet(ATTR(later.actor, threads));
    }
    bool isAsync = proxyPlane != kNoPlane;
    if (earlier.settledFor && !(threads - (*earlier.settledFor)[isAsync]))
      return true;
    Order order = orderIn(earlier, plane, kNoPlane);
    if (isAsync && !isTrue(ATTR(ATTR(earlier.actor, unit), uses_async_proxy)))
      order = std::min(order, orderIn(earlier, proxyPlane, proxyPlane));
    if (order == Order::Wholly) {
      if (!earlier.settledFor)
        earlier.settledFor = std::make_unique<std::array<ThreadSet, 2>>();
      (*earlier.settledFor)[isAsync] = (*earlier.settledFor)[isAsync] | threads;
    }
    return order != Order::Lacking;
  }

private:
  Order orderIn(const Record &earlier, int each, int ownPlane) const {
    nb::object completion = ATTR(earlier.actor, completion);
    bool hasPlane = !completion.is_none() && !ATTR(completion, plane).is_none();
    int donePlane = hasPlane ? integer(ATTR(earlier.actor, done_plane)(each)) : kNoPlane;
    return orderOf(earlier.access, later.access, *knowledge, each, donePlane, own, ownPlane);
  }

  const Record &later;
  nb::handle given;
  const Partition *knowledge = nullptr;
  nb::object own;
  int plane, proxyPlane;
  ThreadSet threads;
};

/// A list of accesses, newest first, whose tail other lists may share.
struct Link {
  Link(std::shared_ptr<Record> record, std::shared_ptr<Link> rest)
      : record(std::move(record)), rest(std::move(rest)) {}

  // A list may be too long to free by recursion.
  ~Link() {
    while (rest && rest.use_count() == 1)
      rest = std::shared_ptr<Link>(std::move(rest->rest));
  }

  std::shared_ptr<Record> record;
  std::shared_ptr<Link> rest;
  uint64_t seen = 0;
};

using List = std::shared_ptr<Link>;

/// The last plain write, and the reads and atomic writes since.
struct History {
  std::shared_ptr<Record> write;
  List reads, strongReads, updates;
  /// Histories are numbered as they are made.
  uint64_t number = 0;
  /// How many bytes have it.
  int64_t bytes = 0;
  uint64_t seen = 0;
  uint32_t successor = 0;
};

struct Page {
  int shift = kPageShift;
  std::vector<uint32_t> cells{0};

  void split(int finer) {
    std::vector<uint32_t> parts(kPageBytes >> finer);
    for (size_t i = 0; i < parts.size(); ++i)
      parts[i] = cells[i >> (shift - finer)];
    cells = std::move(parts);
    shift = finer;
  }
};

/// The first cell after those that have the same history as `cell`.
uint32_t *endOfRun(uint32_t *cell, uint32_t *last) {
  constexpr int kStride = 32;
  while (last - cell > kStride && cell[0] == cell[kStride] &&
         !std::memcmp(cell, cell + 1, kStride * sizeof *cell))
    cell += kStride;
  uint32_t history = *cell;
  return std::find_if(cell + 1, last, [=](uint32_t other) { return other != history; });
}

/// The list without an earlier round of a loop, for which the new access can stand.
List withoutRepeat(const List &head, const Record &record) {
  std::vector<const Link *> newer;
  for (const Link *link = head.get(); link && newer.size() < kMaxRepeatDistance;
       link = link->rest.get()) {
    const Record &earlier = *link->record;
    if (earlier.block.is(record.block) && ATTR(earlier.actor, op).is(ATTR(record.actor, op)) &&
        isTrue(ATTR(record.access, repeats)(earlier.access))) {
      List rest = link->rest;
      for (auto kept = newer.rbegin(); kept != newer.rend(); ++kept)
        rest = std::make_shared<Link>((*kept)->record, rest);
      return rest;
    }
    newer.push_back(link);
  }
  return head;
}

void push(List &list, const std::shared_ptr<Record> &record) {
  // Whatever would race with the new access races with a sealed block's too, so one is enough.
  const nb::object *block = list ? &list->record->block : nullptr;
  if (!block || block->is(record->block) || !isTrue(ATTR(*block, sealed)))
    list = std::make_shared<Link>(record, list);
}

class Shadow {
public:
  explicit Shadow(int64_t sizeBytes) : sizeBytes(sizeBytes) {}

  nb::list add(nb::handle access, bool writes, bool isStrong, bool isUpdate, bool checksScopes,
               nb::handle known) {
    Array starts = Array::of(ATTR(access, starts), NPY_INT64);
    int64_t width = integer(ATTR(access, width));
    nb::object actor = ATTR(access, actor);
    auto record = std::make_shared<Record>(
        Record{nb::borrow(access), actor, ATTR(actor, block), ++searches, nullptr});
    std::vector<uint32_t> before = findHistories(starts, width);
    nb::list rivals = findRivals(before, *record, writes, isStrong, checksScopes, known);
    for (uint32_t old : before) {
      bool isPlainWrite = writes && !isUpdate;
      uint32_t successor;
      if (!isPlainWrite)
        successor = keep(extended(histories[old], record, isUpdate, isStrong));
      else if (old == before[0])
        successor = keep({record});
      else
        successor = histories[before[0]].successor;
      histories[old].successor = histories[successor].successor = successor;
    }
    for (const Span &span : spans) {
      for (uint32_t *cell = span.first; cell != span.last;) {
        uint32_t old = *cell, successor = histories[old].successor, *start = cell;
        cell = endOfRun(cell, span.last);
        std::fill(start, cell, successor);
        histories[old].bytes -= (cell - start) << span.shift;
        histories[successor].bytes += (cell - start) << span.shift;
      }
    }
    for (uint32_t old : before)
      if (old && !histories[old].bytes) {
        histories[old] = {};
        vacant.push_back(old);
      }
    return rivals;
  }

  nb::object lastWrite(int64_t offset) const {
    auto page = pages.find(offset >> kPageShift);
    if (page == pages.end())
      return nb::none();
    uint32_t cell = page->second.cells[(offset & (kPageBytes - 1)) >> page->second.shift];
    return histories[cell].write ? histories[cell].write->access : nb::none();
  }

  bool hasRival(nb::handle starts, int64_t width, bool writes) {
    ++searches;
    for (uint32_t number : findHistories(Array::of(starts, NPY_INT64), width))
      if (histories[number].write || histories[number].updates || (writes && number))
        return true;
    return false;
  }

private:
  struct Span {
    uint32_t *first, *last;
    int shift;
  };

  /// Sets `spans` to the cells of some rows, and gives their histories, oldest first.
  std::vector<uint32_t> findHistories(const Array &starts, int64_t width) {
    const int64_t *first = starts.data<int64_t>(), *last = first + starts.size();
    int64_t edges = width | kPageBytes, number = -1;
    for (const int64_t *start = first; start != last; ++start) {
      require(width > 0 && *start >= 0 && *start <= sizeBytes - width, "a row is out of bounds");
      edges |= *start;
    }
    int shift = __builtin_ctzll(edges);
    Page *page = nullptr;
    spans.clear();
    for (const int64_t *start = first; start != last; ++start)
      for (int64_t at = *start, end = at + width; at < end;) {
        if (at >> kPageShift != number) {
          page = &pages[number = at >> kPageShift];
          if (page->shift > shift)
            page->split(shift);
        }
        int64_t within = at & (kPageBytes - 1), length = std::min(end - at, kPageBytes - within);
        uint32_t *cell = &page->cells[within >> page->shift];
        if (spans.empty() || spans.back().last != cell || !within)
          spans.push_back({cell, cell, page->shift});
        spans.back().last = cell + (length >> page->shift);
        at += length;
      }
    std::vector<uint32_t> found;
    uint32_t previous = ~0u;
    for (const Span &span : spans)
      for (uint32_t *cell = span.first; cell != span.last; cell = endOfRun(cell, span.last))
        if (*cell != previous &&
            std::exchange(histories[previous = *cell].seen, searches) != searches)
          found.push_back(previous);
    std::sort(found.begin(), found.end(),
              [&](uint32_t a, uint32_t b) { return histories[a].number < histories[b].number; });
    return found;
  }

  nb::list findRivals(const std::vector<uint32_t> &before, const Record &later, bool writes,
                      bool isStrong, bool checksScopes, nb::handle known) const {
    nb::list rivals;
    Filter filter(later, known);
    auto meet = [&](Record &record) {
      if (std::exchange(record.seen, searches) != searches && !filter.settles(record))
        rivals.append(record.access);
    };
    auto walk = [&](Link *link) {
      for (; link && std::exchange(link->seen, searches) != searches; link = link->rest.get())
        meet(*link->record);
    };
    for (uint32_t number : before) {
      const History &history = histories[number];
      if (history.write)
        meet(*history.write);
      if (writes)
        walk(history.reads.get());
      for (Link *strong : {history.updates.get(), writes ? history.strongReads.get() : nullptr}) {
        if (!isStrong)
          walk(strong);
        else if (strong && checksScopes &&
                 !isTrue(ATTR(later.access, shares_scope)(strong->record->access)))
          meet(*strong->record);
      }
    }
    return rivals;
  }

  static History extended(const History &old, const std::shared_ptr<Record> &record, bool isUpdate,
                          bool isStrong) {
    History history{old.write, old.reads, old.strongReads, old.updates};
    if (history.reads && history.updates) {
      // Neither list would end, and each is walked for every entry of the other.
      history.reads = withoutRepeat(history.reads, *record);
      history.updates = withoutRepeat(history.updates, *record);
    }
    push(isUpdate ? history.updates : isStrong ? history.strongReads : history.reads, record);
    return history;
  }

  uint32_t keep(History history) {
    history.number = ++count;
    if (vacant.empty()) {
      vacant.push_back(histories.size());
      histories.emplace_back();
    }
    uint32_t place = vacant.back();
    vacant.pop_back();
    histories[place] = std::move(history);
    return place;
  }

  int64_t sizeBytes;
  std::unordered_map<int64_t, Page> pages;
  /// The first is that of the bytes that nothing has touched.
  std::vector<History> histories{1};
  std::vector<uint32_t> vacant;
  std::vector<Span> spans;
  uint64_t count = 0, searches = 0;
};

} // namespace

void bindShadow(nb::module_ &module) {
  using namespace nb::literals;
  nb::class_<Shadow>(module, "Shadow")
      .def(nb::init<int64_t>())
      .def("add", &Shadow::add, "access"_a, "writes"_a, "is_strong"_a, "is_update"_a,
           "checks_scopes"_a, "known"_a.none())
      .def("last_write", &Shadow::lastWrite)
      .def("has_rival", &Shadow::hasRival);
}

} // namespace tilewright::sim
