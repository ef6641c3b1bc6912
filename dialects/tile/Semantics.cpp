// Verifiers, effects and folds.

#include "Tile.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::tile;

static constexpr int64_t kMaxThreads = 1024;
static constexpr int64_t kMaxArrivals = (1 << 20) - 1;

static ShapedType shaped(Value value) { return cast<ShapedType>(value.getType()); }

static LogicalResult verifySameTile(Operation *op, Value from, Value to) {
  ShapedType source = shaped(from), target = shaped(to);
  if (!source.hasStaticShape() || source.getShape() != target.getShape() ||
      source.getElementType() != target.getElementType())
    return op->emitOpError("needs one static shape and element type, but has ")
           << source << " and " << target;
  return success();
}

static LogicalResult verifyIndices(Operation *op, Value buffer, size_t count) {
  auto type = dyn_cast<ShapedType>(buffer.getType());
  size_t rank = type ? type.getRank() : 1;
  if (count != rank)
    return op->emitOpError("has ") << count << " indices for " << rank << " dimensions";
  return success();
}

static LogicalResult verifyPosition(Operation *op, Value tile, ArrayRef<int64_t> position) {
  if (failed(verifyIndices(op, tile, position.size())))
    return failure();
  for (auto [index, size] : llvm::zip(position, shaped(tile).getShape()))
    if (index < 0 || index >= size)
      return op->emitOpError("has index ") << index << " in a dimension of size " << size;
  return success();
}

static LogicalResult verifyYield(Operation *op, TypeRange expected) {
  Block &body = op->getRegion(0).front();
  if (body.empty() || !isa<YieldOp>(body.back()) || body.back().getOperandTypes() != expected)
    return op->emitOpError("must yield (") << expected << ")";
  return success();
}

static SmallVector<Type> elementTypes(ValueRange tiles) {
  return llvm::map_to_vector(tiles, [](Value tile) { return getElementTypeOrSelf(tile); });
}

LogicalResult KernelOp::verify() {
  if (getThreads() < 1 || getThreads() > kMaxThreads)
    return emitOpError("needs 1 to ") << kMaxThreads << " threads";
  if (getGrid().empty() || getGrid().size() > 3)
    return emitOpError("needs a grid of one to three dimensions");
  if (getArgAttrs().size() != getRegion().getNumArguments())
    return emitOpError("needs one attribute dictionary for each argument");
  for (Type type : getRegion().getArgumentTypes())
    if (!isa<GlobalType>(type) && !type.isSignlessIntOrFloat())
      return emitOpError("takes global buffers and scalars, not ") << type;
  return success();
}

LogicalResult RoleOp::verify() {
  int64_t first = 0, last = kMaxThreads;
  if (auto outer = (*this)->getParentOfType<RoleOp>())
    first = outer.getFirst(), last = outer.getLast();
  else if (auto kernel = (*this)->getParentOfType<KernelOp>())
    last = kernel.getThreads();
  int64_t from = getFirst(), to = getLast();
  if (from < first || from >= to || to > last)
    return emitOpError("needs a range within threads ") << first << " to " << last;
  return verifyYield(*this, getResultTypes());
}

OpFoldResult FloorModOp::fold(FoldAdaptor operands) {
  auto lhs = dyn_cast_or_null<IntegerAttr>(operands.getLhs());
  auto rhs = dyn_cast_or_null<IntegerAttr>(operands.getRhs());
  if (!lhs || !rhs || rhs.getValue().isZero())
    return {};
  APInt rest = lhs.getValue().srem(rhs.getValue());
  if (!rest.isZero() && rest.isNegative() != rhs.getValue().isNegative())
    rest += rhs.getValue();
  return IntegerAttr::get(getType(), rest);
}

LogicalResult AllocOp::verify() {
  ShapedType type = shaped(getResult());
  if (!type.hasStaticShape() || type.getNumElements() == 0)
    return emitOpError("needs a static, non-empty shape");
  if (getLayout() && !isa<FragmentType>(type))
    return emitOpError("takes a layout only for a fragment");
  int64_t span = getSwizzle().value_or(0);
  if (span == 0)
    return success();
  if (!isa<SharedType>(type) || !llvm::is_contained({32, 64, 128}, span))
    return emitOpError("can swizzle only shared memory, by 32, 64 or 128 bytes");
  int64_t elementBytes = llvm::divideCeil(type.getElementTypeBitWidth(), 8);
  if (type.getRank() < 2 || type.getShape().back() * elementBytes % span)
    return emitOpError("needs rows that are a multiple of the swizzle span");
  return success();
}

LogicalResult SliceOp::verify() {
  ShapedType source = shaped(getSource()), result = shaped(getResult());
  if (failed(verifyIndices(*this, getSource(), getIndices().size())))
    return failure();
  if (!result.hasStaticShape() || source.clone(result.getShape()) != result)
    return emitOpError("must give a static shape in the same memory and element type");
  int64_t previous = -1;
  for (int64_t dim : getDims()) {
    if (dim <= previous || dim >= source.getRank())
      return emitOpError("needs increasing dimensions of its source");
    previous = dim;
  }
  return verifyIndices(*this, getResult(), getDims().size());
}

LogicalResult ReinterpretOp::verify() {
  ShapedType source = shaped(getSource()), result = shaped(getResult());
  if (source.getTypeID() != result.getTypeID())
    return emitOpError("must stay in the same memory");
  if (getSizes().size() != result.getNumDynamicDims())
    return emitOpError("needs one operand for each dynamic size");
  if (getAddress())
    return isa<GlobalType>(source) ? success() : emitOpError("takes an address only in global memory");
  auto bytes = [](ShapedType type) {
    return type.getNumElements() * llvm::divideCeil(type.getElementTypeBitWidth(), 8);
  };
  if (source.hasStaticShape() && result.hasStaticShape() && bytes(source) != bytes(result))
    return emitOpError("must keep the size in bytes");
  return success();
}

LogicalResult AddressOp::verify() {
  Type type = getBuffer().getType();
  bool isPassed = llvm::all_of(getResult().getUsers(), llvm::IsaPred<CallOp>);
  if (isa<FragmentType>(type) || (isa<LocalType>(type) && !isPassed))
    return emitOpError("names registers, which have no address");
  return verifyIndices(*this, getBuffer(), getIndices().size());
}

LogicalResult LoadOp::verify() { return verifyIndices(*this, getBuffer(), getIndices().size()); }
LogicalResult StoreOp::verify() { return verifyIndices(*this, getBuffer(), getIndices().size()); }

LogicalResult AtomicOp::verify() {
  if (getKind() == "nibble") {
    Type types[] = {IntegerType::get(getContext(), 8), IntegerType::get(getContext(), 32)};
    if (getType() != types[0] || getValues().getTypes() != TypeRange(ArrayRef<Type>(types)))
      return emitOpError("needs a buffer of bytes, an i8 and an i32");
    return verifyIndices(*this, getBuffer(), getIndices().size());
  }
  size_t count = getKind() == "load" ? 0 : getKind() == "cas" ? 2 : 1;
  if (getValues().getTypes() != TypeRange(SmallVector<Type>(count, getType())))
    return emitOpError("needs ") << count << " values of type " << getType();
  return verifyIndices(*this, getBuffer(), getIndices().size());
}

LogicalResult CopyOp::verify() { return verifySameTile(*this, getSource(), getTarget()); }
LogicalResult ReadOp::verify() { return verifySameTile(*this, getSource(), getResult()); }
LogicalResult WriteOp::verify() { return verifySameTile(*this, getValue(), getTarget()); }
LogicalResult ConvertOp::verify() { return verifySameTile(*this, getValue(), getResult()); }
LogicalResult TmaLoadOp::verify() { return verifySameTile(*this, getSource(), getTarget()); }
LogicalResult TmaStoreOp::verify() { return verifySameTile(*this, getSource(), getTarget()); }
LogicalResult AsyncCopyOp::verify() { return verifySameTile(*this, getSource(), getTarget()); }
LogicalResult ExtractOp::verify() { return verifyPosition(*this, getValue(), getPosition()); }
LogicalResult InsertOp::verify() { return verifyPosition(*this, getValue(), getPosition()); }

LogicalResult ParallelOp::verify() {
  ArrayRef<int64_t> shape = getShape();
  if (llvm::any_of(shape, [](int64_t size) { return size < 1; }))
    return emitOpError("needs positive extents");
  SmallVector<Type> arguments(shape.size(), IntegerType::get(getContext(), 32));
  llvm::append_range(arguments, elementTypes(getInputs()));
  if (getRegion().getArgumentTypes() != TypeRange(arguments))
    return emitOpError("needs the block arguments (") << arguments << ")";

  SmallVector<Value> tiles(getInputs());
  llvm::append_range(tiles, getOutputs());
  if (getMaps().size() != tiles.size())
    return emitOpError("needs one map for each input and result");
  for (auto [number, tile] : llvm::enumerate(tiles)) {
    ArrayRef<int64_t> map = cast<DenseI64ArrayAttr>(getMaps()[number]).asArrayRef();
    if (failed(verifyIndices(*this, tile, map.size())))
      return failure();
    for (auto [dim, size] : llvm::zip(map, shaped(tile).getShape()))
      if (dim >= int64_t(shape.size()) || size != (dim < 0 ? 1 : shape[dim]) ||
          (dim >= 0 && llvm::count(map, dim) > 1))
        return emitOpError("indexes ") << tile.getType() << " with loops of other extents";
    if (number >= getInputs().size() && shaped(tile).getNumElements() != ShapedType::getNumElements(shape))
      return emitOpError("must give each iteration its own element of ") << tile.getType();
  }
  return verifyYield(*this, elementTypes(getOutputs()));
}

LogicalResult ReduceOp::verify() {
  SmallVector<Type> elements = elementTypes(getInputs()), pairs = elements;
  llvm::append_range(pairs, elements);
  if (elements.empty() || getIdentities().getTypes() != TypeRange(elements) ||
      elementTypes(getOutputs()) != elements || getRegion().getArgumentTypes() != TypeRange(pairs))
    return emitOpError("needs an identity, a result and two block arguments for each input");
  ArrayRef<int64_t> shape = shaped(getInputs().front()).getShape();
  if (getAxis() >= shape.size())
    return emitOpError("has no axis ") << getAxis() << " to reduce";
  auto others = [&](ArrayRef<int64_t> sizes) {
    SmallVector<int64_t> rest(sizes);
    if (sizes.size() == shape.size())
      rest.erase(rest.begin() + getAxis());
    return rest;
  };
  for (auto [input, output] : llvm::zip(getInputs(), getOutputs()))
    if (shaped(input).getShape() != shape || others(shaped(output).getShape()) != others(shape))
      return emitOpError("must keep the sizes of the other axes");
  return verifyYield(*this, elements);
}

template <typename Product> static LogicalResult verifyProduct(Product op, Value sum) {
  ShapedType a = shaped(op.getA()), b = shaped(op.getB()), result = shaped(sum);
  if (a.getRank() != 2 || b.getRank() != 2 || result.getRank() != 2 || !a.hasStaticShape() ||
      !b.hasStaticShape())
    return op.emitOpError("needs two-dimensional, static operands");
  int64_t m = a.getDimSize(op.getTransposeA()), k = a.getDimSize(!op.getTransposeA());
  int64_t depth = b.getDimSize(op.getTransposeB());
  int64_t n = b.getDimSize(!op.getTransposeB()) * (op.getPair() ? 2 : 1);
  if (k != depth)
    return op.emitOpError("contracts ") << k << " columns with " << depth << " rows";
  if (result.getDimSize(0) != m || result.getDimSize(1) != n)
    return op.emitOpError("gives a ") << m << "x" << n << " product, not " << result;
  return success();
}

LogicalResult GemmOp::verify() {
  if (failed(verifyProduct(*this, getResult())))
    return failure();
  if (getKeep() && !getAcc())
    return emitOpError("has no accumulator to keep");
  return success();
}

void GemmOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  for (OpOperand *operand : {&getAMutable(), &getBMutable()})
    if (!isa<TensorType>(operand->get().getType()))
      effects.emplace_back(MemoryEffects::Read::get(), operand);
  // Waits count groups, so a product in flight may be neither dropped nor merged.
  if (getInFlight())
    effects.emplace_back(MemoryEffects::Write::get());
}

LogicalResult SetRegistersOp::verify() {
  if (getCount() < 24 || getCount() > 256 || getCount() % 8)
    return emitOpError("needs a multiple of 8 from 24 to 256");
  return success();
}

LogicalResult AllocBarriersOp::verify() {
  if (int64_t(getArrivals().size()) != getType().getCount() || getArrivals().empty())
    return emitOpError("needs one arrival count for each barrier");
  if (llvm::any_of(getArrivals(), [](int64_t count) { return count < 1 || count > kMaxArrivals; }))
    return emitOpError("needs arrival counts from 1 to ") << kMaxArrivals;
  return success();
}

LogicalResult TensorMmaOp::verify() {
  size_t count = getScaleStart() ? 2 : 0;
  if (getScales().size() != count || getScaleBlocks().value_or(ArrayRef<int64_t>()).size() != count)
    return emitOpError("needs two scales, two block sizes and a start, or none of them");
  return verifyProduct(*this, getD());
}

LogicalResult TensorCopyOp::verify() {
  ShapedType source = shaped(getSource()), target = shaped(getTarget());
  if (source.getRank() != 1 || source.getElementTypeBitWidth() != 32 ||
      source.getNumElements() % 128)
    return emitOpError("copies a multiple of 128 words, not ") << source;
  if (source.clone({128, source.getNumElements() / 32}).getShape() != target.getShape())
    return emitOpError("needs 128 rows, and 4 columns for each 128 words, not ") << target;
  return success();
}

LogicalResult TensorAcquireOp::verify() {
  if (!llvm::is_contained({32u, 64u, 128u, 256u, 512u}, getColumns()))
    return emitOpError("needs a power of two from 32 to 512");
  return success();
}

LogicalResult PtxOp::verify() {
  size_t tied = getTied();
  if (tied > getInputs().size() || tied > getOutputs().size() ||
      !llvm::equal(getInputs().take_front(tied).getTypes(), getOutputs().take_front(tied).getTypes()))
    return emitOpError("ties ") << tied << " results to operands, which must have their types";
  return success();
}

LogicalResult CallOp::verify() {
  size_t count = llvm::count_if(getTypes().getAsValueRange<StringAttr>(),
                                [](StringRef type) { return !type.starts_with("\""); });
  if (count != getInputs().size() + getNumResults())
    return emitOpError("needs a type for each operand and result");
  return success();
}

LogicalResult TensorMapOp::verify() {
  if (!getDims())
    return verifyIndices(*this, getBuffer(), getBox().size());
  int64_t rank = shaped(getBuffer()).getRank();
  if (getDims()->size() != getBox().size() ||
      llvm::any_of(*getDims(), [&](int64_t dim) { return dim < -1 || dim >= rank; }))
    return emitOpError("needs a dimension of the tensor, or -1, for each side of the box");
  return success();
}
