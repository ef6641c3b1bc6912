// The library that `tw.export` copies and appends its kernels to. It speaks the tvm-ffi ABI.
//
// docs/export.md gives the format of what is appended.

#include "Failure.h"
#include "Route.h"

#include <dlfcn.h>
#include <link.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <mutex>

namespace tilewright {
namespace {

constexpr std::string_view kMagic = "Tilewright export\n";
constexpr int64_t kVersion = 1;
constexpr int64_t kAnyByte = -1;

struct Parameter {
  enum class Kind { Tensor, Integer, Real };
  std::string name;
  Kind kind;
  int64_t type, rank;
  std::string typeName;
};

// The kernels for one architecture.
struct Target {
  std::string name;
  int64_t major, leastMinor, mostMinor, sharedBytes;
  Tree tree;
  std::vector<Route> routes;
  size_t longestTail = 0;
};

struct Contents {
  std::string name, summary;
  std::vector<Parameter> parameters;
  size_t outputs;
  std::vector<std::string> reasons;
  std::vector<Target> targets;
};

// The CRC-32 of zlib.
uint32_t checksum(std::string_view bytes) {
  uint32_t table[256], sum = ~0u;
  for (uint32_t entry = 0; entry < 256; ++entry) {
    table[entry] = entry;
    for (int bit = 0; bit < 8; ++bit)
      table[entry] = table[entry] >> 1 ^ (table[entry] & 1 ? 0xEDB88320 : 0);
  }
  for (unsigned char byte : bytes)
    sum = table[(sum ^ byte) & 0xFF] ^ sum >> 8;
  return ~sum;
}

// What follows the library's program headers, which `tw.export` has moved to its end.
std::string_view appended(std::string_view file, const char *path) {
  ElfW(Ehdr) header{};
  file.copy(reinterpret_cast<char *>(&header), sizeof header);
  file.remove_prefix(std::min(file.size(), header.e_phoff + header.e_phnum * header.e_phentsize));
  if (file.substr(0, kMagic.size()) != kMagic || file.size() < kMagic.size() + 24)
    throw Failure(path, " has no kernels: it is truncated, or a tool such as strip rewrote it");
  Reader reader(file.substr(kMagic.size()));
  if (const int64_t version = reader.word(); version > kVersion)
    throw Failure(path, " has version ", version, " of Tilewright's format, which is newer than ",
                  kVersion, ", the one that its loader reads; export it again");
  const int64_t size = reader.word(), sum = reader.word();
  file.remove_prefix(kMagic.size() + 24);
  if (int64_t(file.size()) < size)
    throw Failure(path, " is truncated: its last ", size - file.size(), " bytes are missing");
  if (checksum(file.substr(0, size)) != sum)
    throw Failure(path, " is damaged: its checksum is wrong");
  return file.substr(0, size);
}

Contents parse(Reader reader) {
  Contents found{std::string(reader.bytes()), std::string(reader.bytes()), {}, 0, {}, {}};
  for (int64_t count = reader.word(); count > 0; --count)
    found.parameters.push_back({std::string(reader.bytes()), Parameter::Kind(reader.word()),
                                reader.word(), reader.word(), std::string(reader.bytes())});
  found.outputs = reader.word();
  for (int64_t count = reader.word(); count > 0; --count)
    found.reasons.emplace_back(reader.bytes());
  std::vector<std::shared_ptr<Binary>> binaries;
  for (int64_t count = reader.word(); count > 0; --count)
    binaries.push_back(std::make_shared<Binary>(reader.bytes()));
  Functions functions;
  for (int64_t count = reader.word(); count > 0; --count)
    functions.emplace_back(new Function{binaries.at(reader.word()), reader.bytes(),
                                        int(reader.word()), int(reader.word()), int(reader.word()),
                                        bool(reader.word())});
  for (int64_t count = reader.word(); count > 0; --count) {
    Target &target = found.targets.emplace_back(Target{std::string(reader.bytes()),
                                                       reader.word(),
                                                       reader.word(),
                                                       reader.word(),
                                                       reader.word(),
                                                       {},
                                                       {}});
    for (int64_t routes = reader.word(); routes > 0; --routes) {
      target.tree.add(reader.code(), target.routes.size());
      const Route &route = target.routes.emplace_back(reader, functions);
      target.longestTail = std::max(target.longestTail, route.registers());
    }
  }
  return found;
}

// The file is read as it is loaded, since it may be replaced later. Loading itself cannot fail.
struct File {
  File() {
    try {
      Dl_info self;
      dladdr(reinterpret_cast<void *>(&checksum), &self);
      std::ostringstream bytes;
      bytes << std::ifstream(self.dli_fname, std::ios::binary).rdbuf();
      contents = parse(Reader(appended(bytes.str(), self.dli_fname)));
    } catch (const std::exception &error) {
      fault = error.what();
    }
  }
  const Contents &get() const { return fault.empty() ? contents : throw Failure(fault); }

  Contents contents;
  std::string fault;
} file;

struct Refusal : Failure {
  using Failure::Failure;
};
struct Raised {}; // tvm-ffi already has the error.

int64_t typeOf(const DLTensor &tensor) {
  return tensor.dtype.code | tensor.dtype.bits << 8 | tensor.dtype.lanes << 16;
}

DLDataType dataType(int64_t type) {
  return {uint8_t(type), uint8_t(type >> 8), uint16_t(type >> 16)};
}

std::string typeName(DLDataType type) {
  TVMFFIAny text{};
  if (TVMFFIDataTypeToString(&type, &text))
    throw Raised();
  if (text.type_index == kTVMFFISmallStr)
    return {text.v_bytes, text.small_str_len};
  const TVMFFIByteArray *bytes = TVMFFIBytesGetByteArrayPtr(text.v_obj);
  std::string name(bytes->data, bytes->size);
  TVMFFIObjectDecRef(text.v_obj);
  return name;
}

std::string spelled(const int64_t *numbers, size_t count) {
  std::string text;
  for (size_t index = 0; index < count; ++index)
    text += joined(index ? ", " : "", numbers[index]);
  return joined("(", text, count == 1 ? ",)" : ")");
}

// Stream-ordered memory from a pool that keeps what is freed.
struct Scratch final : Lender {
  Scratch(Device &device, CUstream stream) : device(device), stream(stream) {}
  ~Scratch() {
    for (CUdeviceptr address : held)
      device.driver.cuMemFreeAsync(address, stream);
  }

  CUdeviceptr lend(int64_t sizeBytes) override {
    CUdeviceptr address;
    TILEWRIGHT_CALL(device, cuMemAllocFromPoolAsync, &address, sizeBytes, pool(), stream);
    return held.emplace_back(address);
  }

  CUmemoryPool pool() {
    static std::mutex lock;
    static CUmemoryPool pools[kMostDevices];
    std::lock_guard guard(lock);
    if (CUmemoryPool &made = pools[device.ordinal]; !made) {
      DespiteCaptures permission(device);
      CUmemPoolProps properties{};
      properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
      properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      properties.location.id = device.ordinal;
      cuuint64_t kept = ~cuuint64_t(0);
      TILEWRIGHT_CALL(device, cuMemPoolCreate, &made, &properties);
      TILEWRIGHT_CALL(device, cuMemPoolSetAttribute, made, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                      &kept);
    }
    return pools[device.ordinal];
  }

  Device &device;
  CUstream stream;
  std::vector<CUdeviceptr> held;
};

class Invocation {
public:
  Invocation(const TVMFFIAny *args, size_t count) : args(args), count(count) {}
  ~Invocation() {
    for (const TVMFFIAny &output : made)
      TVMFFIObjectDecRef(output.v_obj);
  }

  void run(TVMFFIAny &result) {
    read();
    Device &device = Device::numbered(place.device_id);
    const Target &target = targetFor(device);
    const size_t variables = registers.size();
    registers.resize(variables + target.tree.longest() + target.longestTail);
    const Tree::Match match = target.tree.find(registers.data(), variables);
    if (match.route < 0)
      throw Refusal(contents.name, " cannot take these arguments: ",
                    match.reason < 0 ? "a size is undefined" : contents.reasons.at(match.reason),
                    listing(), "\nIt was exported as ", contents.summary);
    const Route &route = target.routes[match.route];
    size_t filled = match.registers;
    for (size_t index = 0; index < route.outputs.size(); ++index)
      registers[filled++] = output(index, route.outputs[index]);

    Current current(device);
    const auto stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, place.device_id));
    Scratch scratch(device, stream);
    const int64_t scratchBytes = registers[route.scratchBytes];
    registers[filled++] = scratchBytes ? scratch.lend(scratchBytes) : 0;
    route.launch(device, stream, registers.data(), filled, scratch);
    if (!made.empty() &&
        (made.size() == 1 ? TVMFFIAnyViewToOwnedAny(&made[0], &result)
                          : TVMFFIFunctionCall(arrayMaker(), made.data(), made.size(), &result)))
      throw Raised();
  }

private:
  struct Span {
    int64_t low, high;
    std::string_view name;
  };

  template <typename... Parts> Refusal refusal(std::string_view name, const Parts &...parts) const {
    return Refusal(contents.name, " cannot take `", name, "`: ", parts...);
  }

  static TVMFFIObjectHandle arrayMaker() {
    const TVMFFIByteArray name{"ffi.Array", 9};
    static TVMFFIObjectHandle function = nullptr;
    static const int status = TVMFFIFunctionGetGlobal(&name, &function);
    return status ? throw Raised() : function;
  }

  const DLTensor &tensor(std::string_view name, const TVMFFIAny &arg, int64_t type,
                         std::string_view wanted) {
    if (arg.type_index != kTVMFFITensor && arg.type_index != kTVMFFIDLTensorPtr)
      throw refusal(name, "it must be a tensor");
    const DLTensor &found = arg.type_index == kTVMFFITensor ? *TVMFFITensorGetDLTensorPtr(arg.v_obj)
                                                            : *static_cast<DLTensor *>(arg.v_ptr);
    if (found.device.device_type != kDLCUDA && found.device.device_type != kDLCUDAManaged)
      throw refusal(name, "it is not on a GPU");
    if (spans.empty())
      place = found.device;
    if (found.device.device_id != place.device_id)
      throw refusal(name, "it is on GPU ", found.device.device_id, ", and `", spans[0].name,
                    "` on GPU ", place.device_id);
    const bool isByte = type == kAnyByte || (type >> 8 & 0xFF) < 8;
    if (isByte ? elementBytes(typeOf(found)) != 1 : typeOf(found) != type)
      throw refusal(name, "its elements are ", typeName(found.dtype), ", and must be ",
                    wanted.empty() ? typeName(dataType(type)) : wanted);
    return found;
  }

  // Appends its address, sizes and strides, and notes the bytes that it spans.
  void describe(std::string_view name, const DLTensor &tensor, std::vector<int64_t> &facts) {
    const int64_t address = intptr_t(tensor.data) + tensor.byte_offset, rank = tensor.ndim;
    facts.push_back(address);
    facts.insert(facts.end(), tensor.shape, tensor.shape + rank);
    facts.resize(facts.size() + rank);
    int64_t *strides = facts.data() + facts.size() - rank, dense = 1, low = 0, high = 1;
    const bool isEmpty = std::count(tensor.shape, tensor.shape + rank, 0);
    for (int64_t dim = rank; dim-- > 0;) {
      // Producers differ in the strides that are never used.
      const bool isUsed = tensor.strides && tensor.shape[dim] > 1 && !isEmpty;
      strides[dim] = isUsed ? tensor.strides[dim] : dense;
      dense = strides[dim] * tensor.shape[dim];
      (strides[dim] < 0 ? low : high) += (tensor.shape[dim] - 1) * strides[dim];
    }
    if (!isEmpty && !tensor.data)
      throw refusal(name, "it has no memory");
    const int64_t width = isEmpty ? 0 : elementBytes(typeOf(tensor));
    spans.push_back({address + low * width, address + high * width, name});
  }

  void read() {
    const auto &parameters = contents.parameters;
    if (count != parameters.size() && count != parameters.size() + contents.outputs) {
      std::string names;
      for (const Parameter &parameter : parameters)
        names += joined(names.empty() ? "" : ", ", parameter.name);
      throw Refusal(contents.name, " takes ", parameters.size(), " arguments (", names, ")",
                    contents.outputs
                        ? joined(", or ", parameters.size() + contents.outputs, " with its outputs")
                        : "",
                    ", and was given ", count);
    }
    std::vector<int64_t> facts;
    for (size_t index = 0; index < parameters.size(); ++index) {
      const auto &[name, kind, type, rank, wanted] = parameters[index];
      const TVMFFIAny &arg = args[index];
      const bool isInteger = arg.type_index == kTVMFFIInt || arg.type_index == kTVMFFIBool;
      if (kind == Parameter::Kind::Tensor) {
        const DLTensor &found = tensor(name, arg, type, wanted);
        if (found.ndim != rank)
          throw refusal(name, "its shape is ", spelled(found.shape, found.ndim),
                        ", and its rank must be ", rank);
        describe(name, found, facts);
      } else if (kind == Parameter::Kind::Integer) {
        registers.push_back(isInteger ? arg.v_int64 : throw refusal(name, "it must be an integer"));
      } else {
        if (!isInteger && arg.type_index != kTVMFFIFloat)
          throw refusal(name, "it must be a number");
        const double real = isInteger ? arg.v_int64 : arg.v_float64;
        std::memcpy(&registers.emplace_back(), &real, sizeof real);
      }
    }
    numbers = registers.size();
    registers.insert(registers.end(), facts.begin(), facts.end());
  }

  const Target &targetFor(const Device &device) const {
    std::string names;
    for (const Target &target : contents.targets) {
      if (device.major == target.major && device.minor >= target.leastMinor &&
          device.minor <= target.mostMinor && device.sharedBytes >= target.sharedBytes)
        return target;
      names += joined(names.empty() ? "" : " and ", target.name);
    }
    throw Failure(contents.name, " cannot run on ", device.label, ": it was exported for ", names,
                  "; export it for sm_", device.major, device.minor);
  }

  // The address of an output, which is made unless the caller has passed it.
  int64_t output(size_t index, const Route::Output &wanted) {
    std::vector<int64_t> shape, facts;
    for (int64_t size : wanted.shape)
      shape.push_back(registers[size]);
    if (count == contents.parameters.size()) {
      if (!TVMFFIEnvGetDLPackManagedTensorAllocator())
        throw Refusal(contents.name, " cannot allocate for this caller; pass its outputs too, of ",
                      "which the first is ", typeName(dataType(wanted.type)), " of the shape ",
                      spelled(shape.data(), shape.size()));
      DLTensor prototype{nullptr, place, int32_t(shape.size()), dataType(wanted.type), shape.data(),
                         nullptr, 0};
      TVMFFIObjectHandle handle;
      if (TVMFFIEnvTensorAlloc(&prototype, &handle))
        throw Raised();
      made.emplace_back().type_index = kTVMFFITensor;
      made.back().v_obj = static_cast<TVMFFIObject *>(handle);
      return intptr_t(TVMFFITensorGetDLTensorPtr(handle)->data);
    }
    const std::string name = joined("output ", index);
    const DLTensor &given = tensor(name, args[contents.parameters.size() + index], wanted.type, "");
    if (!std::equal(shape.begin(), shape.end(), given.shape, given.shape + given.ndim))
      throw refusal(name, "its shape is ", spelled(given.shape, given.ndim), ", and must be ",
                    spelled(shape.data(), shape.size()));
    describe(name, given, facts);
    Span &own = spans.back();
    own.name = "another output";
    int64_t dense = 1;
    for (size_t dim = shape.size(); dim-- > 0; dense *= shape[dim])
      if (facts[1 + shape.size() + dim] != dense)
        throw refusal(name, "it must be contiguous");
    if (dense && own.low % 16)
      throw refusal(name, "its address must be a multiple of 16 bytes");
    for (const Span &other : spans)
      if (&other != &own && std::max(other.low, own.low) < std::min(other.high, own.high))
        throw refusal(name, "it overlaps `", other.name, "`");
    return own.low;
  }

  std::string listing() const {
    std::string text;
    const int64_t *number = registers.data(), *facts = number + numbers;
    for (const auto &[name, kind, type, rank, wanted] : contents.parameters) {
      if (kind == Parameter::Kind::Integer)
        text += joined("\n  `", name, "` is ", *number);
      if (kind != Parameter::Kind::Tensor) {
        ++number;
        continue;
      }
      text += joined("\n  `", name, "` has the shape ", spelled(facts + 1, rank), " and strides ",
                     spelled(facts + 1 + rank, rank));
      if (*facts % 16)
        text += joined(", and lies ", *facts % 16, " past a multiple of 16 bytes");
      facts += 1 + 2 * rank;
    }
    return text;
  }

  const Contents &contents = file.get();
  const TVMFFIAny *args;
  const size_t count;
  size_t numbers = 0;
  std::vector<int64_t> registers;
  std::vector<Span> spans;
  std::vector<TVMFFIAny> made;
  DLDevice place{};
};

template <typename Body> int reporting(const Body &body) {
  try {
    return body(), 0;
  } catch (const Refusal &refusal) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", refusal.what());
  } catch (const std::exception &error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  } catch (const Raised &) {
  }
  return -1;
}

} // namespace
} // namespace tilewright

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_main(void *, const TVMFFIAny *args, int32_t count,
                                                 TVMFFIAny *result) {
  return tilewright::reporting([&] { tilewright::Invocation(args, count).run(*result); });
}

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_describe(void *, const TVMFFIAny *, int32_t,
                                                     TVMFFIAny *result) {
  return tilewright::reporting([&] {
    const std::string &summary = tilewright::file.get().summary;
    const TVMFFIByteArray bytes{summary.data(), summary.size()};
    if (TVMFFIStringFromByteArray(&bytes, result))
      throw tilewright::Raised();
  });
}
