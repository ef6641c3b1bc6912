// Makes and reads the dialect's types, and verifies its discardable attributes.

#include "Reflection.h"

#include "Tile.h"
#include "mlir/CAPI/IR.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::tile;

MlirType tileBufferTypeGet(TileSpace space, const std::vector<int64_t> &shape, MlirType element) {
  Type scalar = unwrap(element);
  MLIRContext *context = scalar.getContext();
  switch (scalar.isSignlessIntOrFloat() ? space : TileNoSpace) {
  case TileGlobal:
    return wrap(GlobalType::get(context, shape, scalar));
  case TileShared:
    return wrap(SharedType::get(context, shape, scalar));
  case TileFragment:
    return wrap(FragmentType::get(context, shape, scalar));
  case TileLocal:
    return wrap(LocalType::get(context, shape, scalar));
  case TileTmem:
    return wrap(TmemType::get(context, shape, scalar));
  default:
    return {nullptr};
  }
}

TileSpace tileSpaceOf(MlirType type) {
  return TypeSwitch<Type, TileSpace>(unwrap(type))
      .Case([](GlobalType) { return TileGlobal; })
      .Case([](SharedType) { return TileShared; })
      .Case([](FragmentType) { return TileFragment; })
      .Case([](LocalType) { return TileLocal; })
      .Case([](TmemType) { return TileTmem; })
      .Default([](Type) { return TileNoSpace; });
}

MlirType tileBarriersTypeGet(MlirContext context, int64_t count) {
  return wrap(BarriersType::get(unwrap(context), count));
}

int64_t tileBarrierCount(MlirType type) {
  auto barriers = dyn_cast<BarriersType>(unwrap(type));
  return barriers ? barriers.getCount() : 0;
}

bool tileOwnsType(MlirType type) { return isa<TileDialect>(unwrap(type).getDialect()); }

MlirAttribute tileLayoutAttrGet(MlirContext context, const TileDigits &digits) {
  return wrap(LayoutAttr::get(unwrap(context), digits.first, digits.second));
}

bool tileLayoutDigits(MlirAttribute attribute, TileDigits &digits) {
  auto layout = dyn_cast<LayoutAttr>(unwrap(attribute));
  if (layout)
    digits = {layout.getRegisters().vec(), layout.getThreads().vec()};
  return bool(layout);
}

static llvm::StringMap<std::vector<TileAttributeRule>> &rules() {
  static llvm::StringMap<std::vector<TileAttributeRule>> declared;
  return declared;
}

void tileDeclareAttribute(const std::string &name, TileAttributeRule rule) {
  rules()[name].push_back(std::move(rule));
}

/// `argument` is null for an attribute of an op.
static bool hasForm(Attribute value, const TileAttributeRule &rule, Type argument) {
  auto isWord = [&](Attribute each) {
    auto word = dyn_cast<StringAttr>(each);
    return word && (rule.words.empty() || llvm::is_contained(rule.words, word.getValue()));
  };
  auto inRange = [&](int64_t number) { return rule.least <= number && number <= rule.most; };
  auto array = dyn_cast<ArrayAttr>(value);
  if (rule.form == "unit")
    return isa<UnitAttr>(value);
  if (rule.form == "integer") {
    auto number = dyn_cast<IntegerAttr>(value);
    return number && (number.getType().isSignlessInteger(32) || number.getType().isSignlessInteger(64)) &&
           inRange(number.getInt());
  }
  if (rule.form == "string")
    return isWord(value);
  if (rule.form == "strings")
    return array && llvm::all_of(array, isWord);
  if (rule.form == "records")
    return array && llvm::all_of(array, llvm::IsaPred<DictionaryAttr>);
  auto buffer = dyn_cast_or_null<ShapedType>(argument);
  if (rule.form == "element")
    return buffer && isa<IntegerAttr, FloatAttr>(value) &&
           cast<TypedAttr>(value).getType() == buffer.getElementType();
  auto numbers = dyn_cast<DenseI64ArrayAttr>(value);
  if (!numbers || !llvm::all_of(numbers.asArrayRef(), inRange))
    return false;
  if (rule.form == "per dimension")
    return buffer && numbers.size() == buffer.getRank();
  if (rule.form == "dimensions")
    return buffer && llvm::all_of(numbers.asArrayRef(), [&](int64_t dim) { return dim < buffer.getRank(); });
  return rule.form == "integers";
}

static LogicalResult verifyDeclared(Operation *op, NamedAttribute attribute,
                                    ArrayRef<StringRef> places, Type argument = {}) {
  auto refuse = [&] {
    return op->emitOpError("has `") << attribute.getName().getValue()
                                    << (argument ? "` on an argument, which " : "`, which ");
  };
  auto found = rules().find(attribute.getName().getValue());
  if (found == rules().end())
    return refuse() << "is not declared";
  SmallVector<StringRef> allowed;
  for (const TileAttributeRule &rule : found->second)
    for (StringRef place : rule.places) {
      if (!llvm::is_contained(places, place))
        allowed.push_back(place);
      else if (hasForm(attribute.getValue(), rule, argument))
        return success();
      else
        return refuse() << "must be " << rule.description << ", not " << attribute.getValue();
    }
  return refuse() << "belongs on: " << llvm::join(allowed, ", ");
}

LogicalResult TileDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  SmallVector<StringRef> places{op->getName().getStringRef()};
  if (op->getParentOfType<KernelOp>())
    places.push_back("statement");
  return verifyDeclared(op, attribute, places);
}

LogicalResult KernelOp::verifyRegions() {
  for (auto [type, attributes] :
       llvm::zip(getRegion().getArgumentTypes(), getArgAttrs().getAsRange<DictionaryAttr>()))
    for (NamedAttribute attribute : attributes)
      if (failed(verifyDeclared(*this, attribute,
                                {isa<GlobalType>(type) ? "tensor argument" : "scalar argument"}, type)))
        return failure();
  // MLIR asks no dialect about a name without a prefix, so a misspelt argument would go unseen.
  WalkResult result = getOperation()->walk([](Operation *op) -> WalkResult {
    if (op->isRegistered())
      for (NamedAttribute attribute : op->getDiscardableAttrs())
        if (!attribute.getName().getValue().contains('.'))
          return op->emitOpError("has `") << attribute.getName().getValue() << "`, which is not declared";
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}
