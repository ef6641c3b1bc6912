#include "Partition.h"

namespace tilewright::sim {
namespace {

/// The view with another clock.
nb::object knowing(const Partition::Part &part, const ClockNode::Pointer &root) {
  if (root == part.clock->root)
    return part.view;
  PyObject *view = part.view.ptr();
  nb::object clock = nb::cast(Clock{root});
  nb::object items = owned(PyTuple_New(PyTuple_GET_SIZE(view)));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(view); ++i)
    PyTuple_SET_ITEM(items.ptr(), i, Py_NewRef(i ? PyTuple_GET_ITEM(view, i) : clock.ptr()));
  return owned(PyTuple_Type.tp_new(Py_TYPE(view), nb::make_tuple(items).ptr(), nullptr));
}

bool agreeBesideClocks(nb::handle a, nb::handle b) {
  Py_ssize_t size = PyTuple_GET_SIZE(a.ptr());
  for (Py_ssize_t i = 1; i < size && size == PyTuple_GET_SIZE(b.ptr()); ++i)
    if (!nb::handle(PyTuple_GET_ITEM(a.ptr(), i)).equal(nb::handle(PyTuple_GET_ITEM(b.ptr(), i))))
      return false;
  return true;
}

/// Gives the threads the views that `change` makes of their parts.
template <class Change> Partition changed(const Partition &old, ThreadSet threads, Change change) {
  Partition result;
  result.parts.reserve(old.parts.size() + 1);
  for (const Partition::Part &part : old.parts) {
    result.add(part.threads - threads, part.view);
    if (ThreadSet inside = part.threads & threads)
      result.add(inside, change(part));
  }
  return result;
}

ClockNode::Pointer joined(const Partition &partition, const ThreadSet &threads,
                          ClockNode::Pointer root, const std::string &sources = "") {
  for (const Partition::Part &part : partition.parts)
    if (part.threads & threads)
      root = join(sources.empty() ? part.clock->root : rearrange(part.clock->root, sources), root);
  return root;
}

Partition withWarpsSynced(const Partition &old, nb::handle threads, uint64_t serial, int32_t time,
                          uint32_t reached, nb::handle own) {
  ThreadSet all(threads);
  Partition result;
  for (const Partition::Part &part : old.parts)
    result.add(part.threads - all, part.view);
  for (size_t number = 0; number < all.warps.size(); ++number) {
    ThreadSet warp;
    if (!(warp.warps[number] = all.warps[number]))
      continue;
    Clock released = Clock::of(serial, warp.toThreads(threads), time, reached, own, ~0u);
    ClockNode::Pointer root = joined(old, warp, released.root);
    for (const Partition::Part &part : old.parts)
      if (ThreadSet inside = part.threads & warp)
        result.add(inside, knowing(part, root));
  }
  return result;
}

} // namespace

void Partition::add(const ThreadSet &threads, nb::object view) {
  if (!threads)
    return;
  require(PyTuple_Check(view.ptr()) && PyTuple_GET_SIZE(view.ptr()), "expected a view");
  const Clock &clock = nb::cast<const Clock &>(nb::handle(PyTuple_GET_ITEM(view.ptr(), 0)));
  for (Part &part : parts)
    if (part.clock->root == clock.root && agreeBesideClocks(part.view, view)) {
      part.threads = part.threads | threads;
      return;
    }
  parts.push_back({threads, std::move(view), &clock});
}

void bindPartition(nb::module_ &module) {
  using Part = Partition::Part;
  nb::class_<Partition>(module, "Partition")
      .def("__init__",
           [](Partition *self, nb::list parts) {
             Partition made;
             for (nb::handle part : parts)
               made.add(ThreadSet(part[0]), part[1]);
             new (self) Partition(std::move(made));
           })
      .def("split",
           [](const Partition &self, nb::handle threads) {
             ThreadSet all(threads);
             nb::list parts;
             for (const Part &part : self.parts)
               if (ThreadSet inside = part.threads & all) {
                 nb::object own = inside == all ? nb::borrow(threads) : inside.toThreads(threads);
                 parts.append(nb::make_tuple(ATTR(own, bits), part.view));
               }
             return parts;
           })
      .def("changed",
           [](const Partition &self, nb::handle threads, nb::handle change) {
             return changed(self, ThreadSet(threads),
                            [&](const Part &it) { return change(it.view); });
           })
      .def("acquired",
           [](const Partition &self, nb::handle threads, const Clock &clock) {
             return changed(self, ThreadSet(threads), [&](const Part &part) {
               return knowing(part, join(part.clock->root, clock.root));
             });
           })
      .def("adopted",
           [](const Partition &self, nb::handle threads, const Clock &clock) {
             return changed(self, ThreadSet(threads),
                            [&](const Part &part) { return knowing(part, clock.root); });
           })
      .def("with_warps_synced", withWarpsSynced)
      .def("joined",
           [](const Partition &self, nb::handle threads, const Clock &clock, nb::bytes sources) {
             return Clock{
                 joined(self, ThreadSet(threads), clock.root, {sources.c_str(), sources.size()})};
           })
      .def("ignorant",
           [](const Partition &self, nb::handle threads, nb::tuple barrier, int64_t time) {
             ThreadSet all(threads), ignorant;
             for (const Part &part : self.parts)
               if (ThreadSet inside = part.threads & all;
                   inside && !part.clock->knowsPhase(barrier, time))
                 ignorant = ignorant | inside;
             return ignorant ? ATTR(ignorant.toThreads(threads), bits) : nb::int_(0);
           });
}

} // namespace tilewright::sim
