// Verifiers of the ops that take a tile apart along an axis, and put it together.

#include "Tile.h"

using namespace mlir;
using namespace mlir::tile;

static LogicalResult verifyParts(Operation *op, ShapedType whole, TypeRange parts, int64_t axis) {
  if (axis < 0 || axis >= whole.getRank())
    return op->emitOpError("has no axis ") << axis << " in " << whole;
  if (whole.getDimSize(axis) != static_cast<int64_t>(parts.size()))
    return op->emitOpError("needs ") << whole.getDimSize(axis) << " parts";
  SmallVector<int64_t> shape(whole.getShape());
  shape.erase(shape.begin() + axis);
  for (Type type : parts) {
    auto part = cast<ShapedType>(type);
    if (part.getShape() != ArrayRef(shape) || part.getElementType() != whole.getElementType())
      return op->emitOpError("has a part ") << part << " that is no slice of " << whole;
  }
  return success();
}

LogicalResult UnstackOp::verify() {
  return verifyParts(*this, getValue().getType(), getResultTypes(), getAxis());
}

LogicalResult StackOp::verify() {
  return verifyParts(*this, getType(), getOperandTypes(), getAxis());
}
