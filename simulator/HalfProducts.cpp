// mma.sync and wgmma on 16-bit floats with float32 sums, straight from and to the registers.

#include "Halves.h"
#include "Registers.h"
#include "Targets.h"

namespace tilewright::sim {
namespace {

constexpr int kMaxK = 16;

ALSO_FOR_AVX2 void widenAll(uint32_t *__restrict out, const uint16_t *halves, int64_t count,
                            bool isBF16) {
  if (isBF16)
    for (int64_t i = 0; i < count; ++i)
      out[i] = uint32_t(halves[i]) << 16;
  else
    for (int64_t i = 0; i < count; ++i)
      out[i] = widenF16(halves[i]);
}

/// The rows of some registers of 32 bits. Empty if any is wider, or must be defined and is not.
std::vector<Registers::Row> rowsOf(const Registers &registers, nb::handle vector, Members threads,
                                   bool isRead) {
  Array ids = Array::of(ATTR(vector, ids), NPY_INT64);
  std::vector<Registers::Row> rows(ids.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i] = registers.row(ids.data<int64_t>()[i]);
    if (rows[i].sizeBytes != 4 || (isRead && Registers::marksIn(rows[i], threads) & 15))
      return {};
  }
  return rows;
}

/// A or B as float32 values, by groups of eight rows that each run along k.
struct Factor {
  /// Says whether the operand is defined. A warp has `groups` of its own, unless all share them.
  bool read(const Registers &registers, nb::handle operand, Members threads, int groups,
            bool isShared, int k, bool isBF16) {
    int warps = threads.count / kWarpThreads;
    if (nb::isinstance<nb::tuple>(operand)) {
      Array bytes = Array::of(operand[0], NPY_UINT8);
      int64_t rows = 8 * groups * (isShared ? 1 : warps);
      require(bytes.size() == 2 * rows * k, "the operand does not fit the shape");
      values.reset(new uint32_t[rows * k]);
      widenAll(values.get(), bytes.data<uint16_t>(), rows * k, isBF16);
      bool isKMajor = isTrue(operand[1]);
      rowStep = isKMajor ? k : 1;
      groupStep = 8 * rowStep;
      warpStep = isShared ? 0 : groups * groupStep;
      for (int i = 0; i < k; ++i)
        along[i] = isKMajor ? i : i * rows;
      return true;
    }
    std::vector<Registers::Row> rows = rowsOf(registers, operand, threads, true);
    if (rows.empty())
      return false;
    require(int(rows.size()) == groups * k / 8, "the operand does not fit the shape");
    // A warp's register is a matrix of 8 x 8. The next goes down, and then along k.
    rowStep = 8, groupStep = 64, warpStep = 64 * rows.size();
    for (int i = 0; i < k; ++i)
      along[i] = i % 8 + i / 8 * groups * groupStep;
    values.reset(new uint32_t[warps * warpStep]);
    for (int warp = 0; warp < warps; ++warp)
      for (size_t i = 0; i < rows.size(); ++i) {
        auto halves = reinterpret_cast<const uint16_t *>(rows[i].values);
        widenAll(&values[warp * warpStep + 64 * i], halves + 2 * threads.index[warp * kWarpThreads],
                 64, isBF16);
      }
    return true;
  }

  const float *row(int warp, int group, int row) const {
    return reinterpret_cast<const float *>(
        &values[warp * warpStep + group * groupStep + row * rowStep]);
  }

  std::unique_ptr<uint32_t[]> values;
  int64_t warpStep, groupStep, rowStep, along[kMaxK];
};

/// A value for each of a warp's eight quads of threads.
using Quads = float __attribute__((vector_size(32)));

ALSO_FOR_AVX2 void multiplyWarp(const Factor &a, const Factor &b, int warp, int k, float sign,
                                const Registers::Row *d, const Registers::Row *c, int groups,
                                int64_t firstThread) {
  Quads left[kMaxK][2];
  for (int i = 0; i < k; ++i)
    for (int half = 0; half < 2; ++half)
      for (int quad = 0; quad < 8; ++quad)
        left[i][half][quad] = sign * a.row(warp, half, quad)[a.along[i]];
  for (int group = 0; group < groups; ++group) {
    // Four registers hold two neighbouring columns of a row, and of the row eight below.
    float results[4][kWarpThreads];
    for (int column = 0; column < 2; ++column) {
      Quads sums[2][4] = {};
      const float *rows[4];
      for (int lane = 0; lane < 4; ++lane)
        rows[lane] = b.row(warp, group, 2 * lane + column);
      for (int i = 0; i < k; ++i)
#pragma GCC unroll 4
        for (int lane = 0; lane < 4; ++lane) {
          float right = rows[lane][b.along[i]];
          sums[0][lane] += left[i][0] * right;
          sums[1][lane] += left[i][1] * right;
        }
      float flat[2][4][8];
      std::memcpy(flat, sums, sizeof flat);
      for (int half = 0; half < 2; ++half)
        for (int quad = 0; quad < 8; ++quad)
#pragma GCC unroll 4
          for (int lane = 0; lane < 4; ++lane)
            results[2 * half + column][4 * quad + lane] = flat[half][lane][quad];
    }
    for (int i = 0; c && i < 4; ++i) {
      const float *addend = reinterpret_cast<float *>(c[4 * group + i].values) + firstThread;
      for (int thread = 0; thread < kWarpThreads; ++thread)
        results[i][thread] += addend[thread];
    }
    for (int i = 0; i < 4; ++i)
      std::memcpy(d[4 * group + i].values + 4 * firstThread, results[i], sizeof results[i]);
  }
}

bool multiplyHalves(Registers &registers, nb::handle threads, nb::handle results, nb::handle left,
                    nb::handle right, nb::handle addend, int k, bool isBF16, float sign) {
  Members members = membersOf(threads, registers.width);
  require(members.count % kWarpThreads == 0 && (k == 8 || k == kMaxK), "there is no such shape");
  bool adds = !addend.is_none(), isInPlace = addend.is(results);
  std::vector<Registers::Row> d = rowsOf(registers, results, members, isInPlace), c;
  if (adds && !isInPlace)
    c = rowsOf(registers, addend, members, true);
  int groups = d.size() / 4;
  Factor a, b;
  if (d.empty() || (adds && !isInPlace && c.size() != d.size()) ||
      !a.read(registers, left, members, 2, false, k, isBF16) ||
      !b.read(registers, right, members, groups, true, k, isBF16))
    return false;
  for (int warp = 0; warp < members.count / kWarpThreads; ++warp)
    multiplyWarp(a, b, warp, k, sign, d.data(), adds ? (isInPlace ? d : c).data() : nullptr, groups,
                 members.index[warp * kWarpThreads]);
  if (!isInPlace)
    for (const Registers::Row &row : d)
      Registers::clearMarks(row, members);
  return true;
}

} // namespace

void bindHalfProducts(nb::module_ &module) {
  using namespace nb::literals;
  module.def("multiply_halves", multiplyHalves, "registers"_a, "threads"_a, "d"_a, "a"_a, "b"_a,
             "c"_a.none(), "k"_a, "is_bf16"_a, "sign"_a);
}

} // namespace tilewright::sim
