// Verifiers and effects of channels.

#include "Tile.h"

using namespace mlir;
using namespace mlir::tile;
using Effects = SmallVectorImpl<MemoryEffects::EffectInstance>;

LogicalResult ChannelOp::verify() {
  if (!getPayload())
    return success();
  if (getScope() == "turns")
    return emitOpError("has no payload if it passes turns");
  ArrayRef<int64_t> shape = cast<ShapedType>(getPayload().getType()).getShape();
  if (shape.empty() || shape.front() != int64_t(getDepth()))
    return emitOpError("needs a payload of ") << getDepth() << " slots";
  return success();
}

void ChannelOp::getAsmResultNames(OpAsmSetValueNameFn name) { name(getResult(), getLabel()); }

static LogicalResult verifyUse(Operation *op) {
  Value used = op->getOperand(0);
  if (!isa<ChannelType>(used.getType()))
    return success();
  auto channel = used.getDefiningOp<ChannelOp>();
  if (!channel)
    return op->emitOpError("needs the result of a tile.channel");
  if (channel.getScope() == "turns" && !isa<AwaitOp, ReleaseOp>(op))
    return op->emitOpError("has no meaning for turns, which are awaited and released");
  return success();
}

static void addEffects(Operation *op, Effects &effects) {
  OpOperand *used = &op->getOpOperand(0);
  auto channel = used->get().getDefiningOp<ChannelOp>();
  if (!isa<ChannelType>(used->get().getType())) {
    effects.emplace_back(MemoryEffects::Write::get(), used);
  } else if (channel && channel.getPayload()) {
    effects.emplace_back(MemoryEffects::Write::get(), &channel->getOpOperand(0));
  } else {
    effects.emplace_back(MemoryEffects::Read::get());
    effects.emplace_back(MemoryEffects::Write::get());
  }
}

#define CHANNEL_USE(Op)                                                                            \
  LogicalResult Op::verify() { return verifyUse(*this); }                                          \
  void Op::getEffects(Effects &effects) { addEffects(*this, effects); }

CHANNEL_USE(AcquireOp)
CHANNEL_USE(CommitOp)
CHANNEL_USE(AwaitOp)
CHANNEL_USE(ReleaseOp)
CHANNEL_USE(DrainOp)
