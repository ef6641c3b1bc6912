// Runs instructions that only compute on registers, many at a call.

#include "Kernels.h"
#include "Registers.h"

#include <algorithm>

namespace tilewright::sim {
namespace {

struct Type {
  Type() = default;
  explicit Type(nb::handle dtype)
      : sizeBytes(PyDataType_ELSIZE(asDType(dtype))), kind(asDType(dtype)->kind) {}

  int bits() const { return kind == 'b' ? 1 : 8 * sizeBytes; }

  uint8_t sizeBytes = 0;
  char kind = 0;
};

/// A kernel, with the types of its operands.
struct Operation {
  Operation(const char *name, nb::handle resultType, nb::tuple sourceTypes, uint64_t option)
      : kernel(findKernel(name)), result(resultType), count(sourceTypes.size()), option(option) {
    require(kernel && count >= 1 && count <= kMaxSources, "there is no such kernel");
    isWide = result.sizeBytes > 4;
    for (int i = 0; i < count; ++i) {
      sources[i] = Type(sourceTypes[i]);
      isWide |= sources[i].sizeBytes > 4;
    }
    require(!isWide || kernel->wide, "this kernel has no 64-bit form");
  }

  const Kernel *kernel;
  Type result, sources[kMaxSources];
  int count;
  bool isWide;
  uint64_t option;
};

/// A register. A predicate's complement has the complement of its number.
struct Source {
  Source() = default;
  explicit Source(int64_t number) : id(number < 0 ? ~number : number), isNegated(number < 0) {}

  int32_t id = -1;
  bool isNegated = false;
};

struct Computation {
  Operation operation;
  int32_t result;
  Source sources[kMaxSources];
};

template <class W> W extended(W value, Type type) {
  int spare = 8 * sizeof(W) - type.bits();
  return type.kind == 'i' ? W(std::make_signed_t<W>(value << spare) >> spare)
                          : W(value << spare) >> spare;
}

template <class W, class T>
void loadAs(W *__restrict words, const Registers::Row &row, Members threads) {
  if (threads.isRun() && row.sizeBytes == sizeof(T)) {
    const T *cells = reinterpret_cast<const T *>(row.values) + threads.index[0];
    for (int i = 0; i < threads.count; ++i)
      words[i] = W(cells[i]);
  } else {
    for (int i = 0; i < threads.count; ++i)
      words[i] = W(*reinterpret_cast<const T *>(row.values + threads.index[i] * row.sizeBytes));
  }
}

/// The threads' values as words: the row's own, or else those put into `words`.
template <class W>
const W *load(W *words, const Registers::Row &row, Type type, bool isNegated, Members threads) {
  if (threads.isRun() && type.sizeBytes == sizeof(W) && row.sizeBytes == sizeof(W) && !isNegated)
    return reinterpret_cast<const W *>(row.values) + threads.index[0];
  withUnsigned(type.sizeBytes, [&](auto zero) {
    if (type.kind == 'i')
      loadAs<W, std::make_signed_t<decltype(zero)>>(words, row, threads);
    else
      loadAs<W, decltype(zero)>(words, row, threads);
  });
  if (isNegated)
    for (int i = 0; i < threads.count; ++i)
      words[i] = extended<W>(~words[i], type);
  return words;
}

/// An integer is extended to fill a wider register.
int filledBytes(Type type, const Registers::Row &row) {
  return type.kind == 'i' || type.kind == 'u' ? row.sizeBytes : type.sizeBytes;
}

template <class W>
void store(const W *__restrict words, Registers::Row row, Type type, Members threads) {
  withUnsigned(filledBytes(type, row), [=](auto zero) {
    using T = decltype(zero);
    if (threads.isRun() && type.sizeBytes == row.sizeBytes) {
      T *cells = reinterpret_cast<T *>(row.values) + threads.index[0];
      T kept = type.kind == 'b' ? 1 : ~zero;
      for (int i = 0; i < threads.count; ++i)
        cells[i] = T(words[i]) & kept;
    } else {
      for (int i = 0; i < threads.count; ++i)
        *reinterpret_cast<T *>(row.values + threads.index[i] * row.sizeBytes) =
            extended<uint64_t>(words[i], type);
    }
  });
}

template <class W> class Execution {
public:
  Execution(const Computation &computation, Registers &registers, Members threads)
      : computation(computation), operation(computation.operation), registers(registers),
        threads(threads),
        variant{operation.sources[0].bits(), operation.sources[0].kind == 'i', operation.option} {}

  void run(Loop<W> loop) {
    W loaded[kMaxSources][kMaxThreads], result[kMaxThreads];
    int suspect = -1;
    for (int i = operation.count - 1; i >= 0; --i) {
      Source source = computation.sources[i];
      rows[i] = registers.row(source.id, operation.sources[i].sizeBytes);
      values[i] = load(loaded[i], rows[i], operation.sources[i], source.isNegated, threads);
      if (Registers::marksIn(rows[i], threads))
        suspect = source.id;
    }
    loop(result, values, threads.count, variant);
    Registers::Row target = registers.row(computation.result, operation.result.sizeBytes);
    if (suspect < 0)
      Registers::clearMarks(target, threads);
    else if (spreadMarks(loop, target))
      registers.origins[computation.result] = registers.origin(suspect);
    store(result, target, operation.result, threads);
  }

private:
  /// Marks the result, and says whether any of it is undefined.
  bool spreadMarks(Loop<W> loop, const Registers::Row &target) {
    W masks[kMaxSources][kMaxThreads], result[kMaxThreads] = {};
    for (int source = 0; source < operation.count; ++source)
      for (int i = 0; i < threads.count; ++i) {
        W mask = 0;
        for (size_t byte = 0; byte < sizeof(W); ++byte)
          mask |= W(rows[source].marks[threads.index[i]] >> byte & 1) * 0xFF << 8 * byte;
        masks[source][i] = extended(mask, operation.sources[source]);
      }
    Spread spread = operation.kernel->spread;
    int moved = spread == Spread::MovesOne   ? 1
                : spread == Spread::MovesTwo ? 2
                                             : kMaxSources * (spread == Spread::MovesFour);
    if (moved) {
      const W *sources[kMaxSources];
      for (int source = 0; source < kMaxSources; ++source)
        sources[source] =
            source < std::min(moved, operation.count) ? masks[source] : values[source];
      loop(result, sources, threads.count, variant);
    }
    uint8_t any = 0;
    for (int i = 0; i < threads.count; ++i) {
      W rest = 0;
      for (int source = moved; source < operation.count; ++source)
        rest |= masks[source][i];
      if (spread == Spread::Parts || (spread == Spread::Floats && operation.isWide)) {
        result[i] = rest;
      } else if (spread == Spread::Upward) {
        result[i] = rest | -rest;
      } else if (spread == Spread::And || spread == Spread::Or) {
        W flip = spread == Spread::Or ? ~W(0) : 0, a = values[0][i] ^ flip, b = values[1][i] ^ flip;
        result[i] = (masks[0][i] & (masks[1][i] | b)) | (masks[1][i] & a);
      } else if (spread == Spread::Halves) {
        result[i] = (masks[0][i] ? 0xFFFF0000 : 0) | (masks[1][i] ? 0xFFFF : 0);
      } else if (rest) {
        result[i] = ~W(0);
      }
      uint64_t mask = extended<uint64_t>(result[i], operation.result);
      uint8_t marks = 0;
      for (int byte = 0; mask && byte < filledBytes(operation.result, target); ++byte)
        marks |= ((mask >> 8 * byte & 0xFF) != 0) << byte;
      any |= target.marks[threads.index[i]] = marks;
    }
    return any;
  }

  static inline const W kZeros[kMaxThreads] = {};

  const Computation &computation;
  const Operation &operation;
  Registers &registers;
  Members threads;
  Variant variant;
  Registers::Row rows[kMaxSources];
  const W *values[kMaxSources] = {kZeros, kZeros, kZeros, kZeros};
};

/// What one instruction does.
struct Computed {
  Computed(const Operation &operation, int32_t result, nb::list sources)
      : computations{{operation, result, {}}} {
    require(int(sources.size()) == operation.count, "the sources do not fit the operation");
    for (int i = 0; i < operation.count; ++i)
      computations[0].sources[i] = Source(integer(sources[i]));
  }

  void run(Registers &registers, Members threads) const {
    for (const Computation &each : computations) {
      if (each.operation.isWide)
        Execution<uint64_t>(each, registers, threads).run(each.operation.kernel->wide);
      else
        Execution<uint32_t>(each, registers, threads).run(each.operation.kernel->narrow);
    }
  }

  std::vector<Computation> computations;
};

/// Consecutive instructions, each under its guard.
class Stretch {
public:
  explicit Stretch(nb::list ops) {
    for (nb::handle op : ops) {
      nb::object guard = ATTR(op, guard), step = ATTR(op, step);
      Source source;
      if (!guard.is_none()) {
        source.id = integer(ATTR(guard, id));
        source.isNegated = isTrue(ATTR(guard, negated));
      }
      entries.push_back({&nb::cast<const Computed &>(step), source, step});
    }
  }

  /// Gives the places in the stretch at which a guard was undefined, if there are any, each with
  /// the threads and the origin.
  nb::object run(Registers &registers, nb::handle threads) const {
    Members all = membersOf(threads, registers.width);
    nb::object doubts = nb::none();
    int64_t active[kMaxThreads];
    for (size_t place = 0; place < entries.size(); ++place) {
      const Entry &entry = entries[place];
      if (entry.guard.id < 0) {
        entry.step->run(registers, all);
        continue;
      }
      Registers::Row guard = registers.row(entry.guard.id);
      if (Registers::marksIn(guard, all) & 1) {
        uint8_t flags[kMaxThreads] = {};
        for (int i = 0; i < all.count; ++i)
          flags[all.index[i]] = guard.marks[all.index[i]] & 1;
        doubts = doubts.is_none() ? nb::list() : doubts;
        nb::borrow<nb::list>(doubts).append(nb::make_tuple(place, toBits(flags, registers.width),
                                                           registers.origin(entry.guard.id)));
      }
      int count = 0;
      for (int i = 0; i < all.count; ++i) {
        active[count] = all.index[i];
        count += (guard.values[all.index[i] * guard.sizeBytes] != 0) != entry.guard.isNegated;
      }
      if (count)
        entry.step->run(registers, {active, count});
    }
    return doubts;
  }

private:
  struct Entry {
    const Computed *step;
    Source guard;
    nb::object owner;
  };

  std::vector<Entry> entries;
};

} // namespace

void bindSteps(nb::module_ &module) {
  nb::class_<Operation>(module, "Operation")
      .def(nb::init<const char *, nb::handle, nb::tuple, uint64_t>());
  nb::class_<Computed>(module, "Computed")
      .def(nb::init<const Operation &, int32_t, nb::list>())
      .def("then",
           [](Computed first, const Computed &second) {
             for (const Computation &each : second.computations)
               first.computations.push_back(each);
             return first;
           })
      .def("__call__", [](const Computed &step, nb::handle block, nb::handle threads) {
        nb::object owner = ATTR(block, registers);
        Registers &registers = nb::cast<Registers &>(owner);
        step.run(registers, membersOf(threads, registers.width));
      });
  nb::class_<Stretch>(module, "Stretch").def(nb::init<nb::list>()).def("run", &Stretch::run);
}

} // namespace tilewright::sim
