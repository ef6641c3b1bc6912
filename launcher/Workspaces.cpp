#include "Workspaces.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>

namespace tilewright {
namespace {

constexpr int64_t kZerosBytes = 1 << 20;

struct Span {
  CUdeviceptr address = 0;
  int64_t sizeBytes = 0;
};

// A device, a stream, the thread if each has its own such stream, a capture, and whether zeroed.
using Owner = std::tuple<const Device *, CUstream, std::thread::id, cuuint64_t, bool>;

std::mutex lock;
std::map<Owner, Span> kept;           // None is freed, since launches in flight may use it.
std::map<const Device *, Span> zeros; // What is left of the last block of zeros.

CUdeviceptr allocate(Device &device, int64_t sizeBytes) {
  CUdeviceptr address;
  TILEWRIGHT_CALL(device, cuMemAlloc, &address, sizeBytes);
  return address;
}

CUdeviceptr newZeros(Device &device, int64_t sizeBytes) {
  Span &left = zeros[&device];
  if (left.sizeBytes < sizeBytes) {
    const int64_t blockBytes = std::max(sizeBytes, kZerosBytes);
    const CUdeviceptr block = allocate(device, blockBytes);
    // On the caller's stream, this could become part of a graph.
    CUstream stream;
    TILEWRIGHT_CALL(device, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    TILEWRIGHT_CALL(device, cuMemsetD8Async, block, 0, blockBytes, stream);
    TILEWRIGHT_CALL(device, cuStreamSynchronize, stream);
    TILEWRIGHT_CALL(device, cuStreamDestroy, stream);
    left = {block, blockBytes};
  }
  left = {left.address + sizeBytes, left.sizeBytes - sizeBytes};
  return left.address - sizeBytes;
}

} // namespace

CUdeviceptr workspace(Device &device, CUstream stream, bool isZeroed, int64_t sizeBytes,
                      Lender &lender) {
  CUstreamCaptureStatus status;
  cuuint64_t capture = 0;
  TILEWRIGHT_CALL(device, cuStreamGetCaptureInfo, stream, &status, &capture, nullptr, nullptr,
                  nullptr, nullptr);
  const bool isCaptured = status != CU_STREAM_CAPTURE_STATUS_NONE;
  if (isCaptured && !isZeroed)
    return lender.lend(sizeBytes);
  const auto thread =
      stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id();
  std::lock_guard guard(lock);
  Span &held = kept[{&device, stream, thread, isCaptured ? capture + 1 : 0, isZeroed}];
  if (held.sizeBytes < sizeBytes) {
    const int64_t grown = std::max(sizeBytes, 2 * held.sizeBytes);
    DespiteCaptures permission(device);
    held = {isZeroed ? newZeros(device, grown) : allocate(device, grown), grown};
  }
  return held.address;
}

} // namespace tilewright
