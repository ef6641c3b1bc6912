#include "Clock.h"

#include "Targets.h"

#include <algorithm>

namespace tilewright::sim {
namespace {

using Node = ClockNode::Pointer;

std::shared_ptr<ClockNode> newNode(uint64_t prefix) {
  static uint64_t count = 0;
  auto node = std::make_shared<ClockNode>();
  node->prefix = prefix;
  node->id = ++count;
  return node;
}

Node branchOf(uint64_t prefix, uint64_t branch, Node low, Node high) {
  auto node = newNode(prefix);
  node->branch = branch;
  node->children[0] = std::move(low);
  node->children[1] = std::move(high);
  return node;
}

Node withChildren(const Node &node, Node low, Node high) {
  bool isSame = low == node->children[0] && high == node->children[1];
  return isSame ? node : branchOf(node->prefix, node->branch, std::move(low), std::move(high));
}

uint64_t above(uint64_t bits, uint64_t branch) { return bits & ~(branch | (branch - 1)); }

ALSO_FOR_AVX2 Times joinTimes(const Times &a, const Times &b, int width) {
  if (!a || !b || a == b)
    return a ? a : b;
  const int32_t *x = a.get(), *y = b.get();
  int32_t aLeads = 0, bLeads = 0;
  for (int i = 0; i < width; ++i) {
    aLeads |= x[i] > y[i];
    bLeads |= y[i] > x[i];
  }
  if (!aLeads || !bLeads)
    return bLeads ? b : a;
  int32_t *latest = new int32_t[width];
  for (int i = 0; i < width; ++i)
    latest[i] = std::max(x[i], y[i]);
  return Times(latest);
}

Node joinLeaves(const Node &a, const Node &b) {
  std::vector<Times> planes = a->width ? a->planes : b->planes;
  if (a->width && b->width) {
    require(a->width == b->width && planes.size() == b->planes.size(), "the clocks do not match");
    for (size_t i = 0; i < planes.size(); ++i) {
      bool repeats = i && a->planes[i] == a->planes[i - 1] && b->planes[i] == b->planes[i - 1];
      planes[i] = repeats ? planes[i - 1] : joinTimes(a->planes[i], b->planes[i], a->width);
    }
  }
  decltype(a->phases) phases;
  phases.reserve(a->phases.size() + b->phases.size());
  std::merge(a->phases.begin(), a->phases.end(), b->phases.begin(), b->phases.end(),
             std::back_inserter(phases));
  auto isSameBarrier = [](auto x, auto y) { return x.first == y.first; };
  phases.erase(phases.begin(), std::unique(phases.rbegin(), phases.rend(), isSameBarrier).base());
  for (const Node *each : {&a, &b})
    if (planes == (*each)->planes && phases == (*each)->phases)
      return *each;
  auto leaf = newNode(a->prefix);
  leaf->width = std::max(a->width, b->width);
  leaf->planes = std::move(planes);
  leaf->phases = std::move(phases);
  return leaf;
}

/// A barrier's address, or a negative number for its name.
int64_t numberOf(nb::handle barrier) {
  if (PyLong_Check(barrier.ptr()))
    return integer(barrier);
  static PyObject *numbers = PyDict_New();
  nb::int_ next(~PyDict_Size(numbers));
  PyObject *number = PyDict_SetDefault(numbers, barrier.ptr(), next.ptr());
  if (!number)
    throw nb::python_error();
  return integer(number);
}

const Clock &asClock(nb::handle clock) { return nb::cast<const Clock &>(clock); }

/// Threads that hold one object share their work, so a clock that did not change stays the same.
nb::object orSame(nb::handle clock, Node root) {
  return root == asClock(clock).root ? nb::borrow(clock) : nb::cast(Clock{std::move(root)});
}

} // namespace

Node join(const Node &a, const Node &b) {
  if (!a || !b || a == b)
    return a ? a : b;
  if (a->branch < b->branch)
    return join(b, a);
  if (a->branch > b->branch && above(b->prefix, a->branch) == a->prefix) {
    if (b->prefix & a->branch)
      return withChildren(a, a->children[0], join(a->children[1], b));
    return withChildren(a, join(a->children[0], b), a->children[1]);
  }
  if (a->branch != b->branch || a->prefix != b->prefix) {
    uint64_t branch = uint64_t(1) << (63 - __builtin_clzll(a->prefix ^ b->prefix));
    bool isHigh = a->prefix & branch;
    return branchOf(above(a->prefix, branch), branch, isHigh ? b : a, isHigh ? a : b);
  }
  for (const auto &[other, result] : a->joined)
    if (Node known = other == b->id ? result.lock() : nullptr)
      return known;
  Node result;
  if (a->branch) {
    Node low = join(a->children[0], b->children[0]), high = join(a->children[1], b->children[1]);
    result = low == b->children[0] && high == b->children[1] ? b : withChildren(a, low, high);
  } else {
    result = joinLeaves(a, b);
  }
  a->joined[a->joins++ % a->joined.size()] = {b->id, result};
  return result;
}

Node rearrange(const Node &node, const std::string &sources) {
  if (!node)
    return node;
  for (const auto &[key, result] : node->rearranged)
    if (key == sources)
      return result ? result : node;
  Node result = node;
  if (node->branch) {
    result = withChildren(node, rearrange(node->children[0], sources),
                          rearrange(node->children[1], sources));
  } else {
    std::vector<Times> planes(node->planes.size());
    for (size_t i = 0; i < std::min(planes.size(), sources.size()); ++i)
      if (uint8_t source = sources[i]; source < planes.size())
        planes[i] = node->planes[source];
    if (planes != node->planes) {
      auto leaf = newNode(node->prefix);
      leaf->width = node->width;
      leaf->planes = std::move(planes);
      leaf->phases = node->phases;
      result = leaf;
    }
  }
  node->rearranged.emplace_back(sources, result == node ? nullptr : result);
  return result;
}

Clock Clock::of(uint64_t serial, nb::handle threads, int32_t time, uint32_t reached, nb::handle own,
                uint32_t kept) {
  Array rows = Array::of(own, NPY_INT32);
  require(rows.rank() == 2 && rows.extent(0) <= 32, "expected a row for each plane");
  auto leaf = newNode(serial);
  int width = leaf->width = rows.extent(1);
  Members members = membersOf(threads, width);
  auto timesOf = [&](auto timeOf) {
    int32_t *times = new int32_t[width]();
    for (int i = 0; i < members.count; ++i)
      times[members.index[i]] = timeOf(members.index[i]);
    return Times(times);
  };
  Times now = reached ? timesOf([&](int64_t) { return time; }) : nullptr;
  leaf->planes.resize(rows.extent(0));
  for (size_t plane = 0; plane < leaf->planes.size(); ++plane) {
    const int32_t *row = rows.data<int32_t>() + plane * width;
    int32_t any = 0;
    if ((kept & ~reached) >> plane & 1 && members.count)
      for (int64_t at = members.index[0], last = members.index[members.count - 1]; at <= last; ++at)
        any |= row[at];
    if (reached >> plane & 1)
      leaf->planes[plane] = now;
    else if (any)
      leaf->planes[plane] = timesOf([&](int64_t at) { return row[at] <= time ? row[at] : 0; });
  }
  return {leaf};
}

const ClockNode *Clock::find(uint64_t serial) const {
  const ClockNode *node = root.get();
  while (node && node->branch)
    node = node->children[(serial & node->branch) != 0].get();
  return node && node->prefix == serial ? node : nullptr;
}

bool Clock::knowsPhase(nb::tuple key, int64_t time) const {
  int64_t barrier = numberOf(key[1]);
  if (const ClockNode *leaf = find(integer(key[0])))
    for (auto [name, completed] : leaf->phases)
      if (name == barrier)
        return completed >= time;
  return time <= 0;
}

void bindClock(nb::module_ &module) {
  nb::class_<Clock>(module, "Clock")
      .def(nb::init<>())
      .def_static("of", Clock::of)
      .def("join",
           [](nb::handle self, nb::handle other) {
             Node root = join(asClock(self).root, asClock(other).root);
             return orSame(root == asClock(self).root ? self : other, root);
           })
      .def("rearranged",
           [](nb::handle self, nb::bytes sources) {
             return orSame(self, rearrange(asClock(self).root, {sources.c_str(), sources.size()}));
           })
      .def("with_phase",
           [](const Clock &self, nb::tuple barrier, int32_t time) {
             auto leaf = newNode(integer(barrier[0]));
             leaf->phases = {{numberOf(barrier[1]), time}};
             return Clock{join(self.root, leaf)};
           })
      .def("knows_phase", &Clock::knowsPhase)
      .def("knows_block", [](const Clock &self, uint64_t serial) {
        const ClockNode *leaf = self.find(serial);
        return leaf && leaf->width;
      });
}

} // namespace tilewright::sim
