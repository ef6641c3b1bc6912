// The dialect's registration, and the syntax that TableGen cannot express.

#include "Tile.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::tile;
using Operand = OpAsmParser::UnresolvedOperand;
using Delimiter = AsmParser::Delimiter;

static ParseResult parseShape(AsmParser &parser, SmallVectorImpl<int64_t> &shape, Type &element) {
  if (parser.parseDimensionList(shape) || parser.parseType(element))
    return failure();
  if (!element.isSignlessIntOrFloat())
    return parser.emitError(parser.getNameLoc(), "elements must be signless integers or floats");
  return success();
}

static void printShape(AsmPrinter &printer, ArrayRef<int64_t> shape, Type element) {
  printer.printDimensionList(shape);
  printer << (shape.empty() ? "" : "x") << element;
}

static ParseResult parseDigits(AsmParser &parser, SmallVectorImpl<int64_t> &digits) {
  return parser.parseCommaSeparatedList(Delimiter::Square, [&]() -> ParseResult {
    SMLoc start = parser.getCurrentLocation();
    int64_t size, dim = 0, stride = 0;
    StringRef word;
    if (parser.parseInteger(size) || parser.parseColon() || parser.parseKeyword(&word))
      return failure();
    if (word != "all") {
      if (!word.consume_front("d") || word.getAsInteger(10, dim))
        return parser.emitError(start, "expected `all` or a dimension such as `d0`");
      if (parser.parseStar() || parser.parseInteger(stride))
        return failure();
    }
    if (size < 1 || stride < 0)
      return parser.emitError(start, "a digit's size and stride must be positive");
    digits.append({size, dim, stride});
    return success();
  });
}

static void printDigits(AsmPrinter &printer, ArrayRef<int64_t> digits) {
  printer << "[";
  for (size_t i = 0; i < digits.size(); i += 3) {
    printer << (i ? ", " : "") << digits[i] << ": ";
    if (digits[i + 2])
      printer << "d" << digits[i + 1] << "*" << digits[i + 2];
    else
      printer << "all";
  }
  printer << "]";
}

static ParseResult parseIndices(OpAsmParser &parser, SmallVectorImpl<Operand> &indices,
                                SmallVectorImpl<Type> &types) {
  return parser.parseCommaSeparatedList(Delimiter::Square, [&]() -> ParseResult {
    types.push_back(parser.getBuilder().getI32Type());
    if (parser.parseOperand(indices.emplace_back()))
      return failure();
    return succeeded(parser.parseOptionalColon()) ? parser.parseType(types.back()) : success();
  });
}

static void printIndices(OpAsmPrinter &printer, Operation *, OperandRange indices, TypeRange) {
  printer << "[";
  llvm::interleaveComma(indices, printer, [&](Value index) {
    printer << index;
    if (!index.getType().isInteger(32))
      printer << " : " << index.getType();
  });
  printer << "]";
}

#include "TileDialect.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "TileTypes.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "TileAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "TileOps.cpp.inc"

namespace {
struct Aliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;
  AliasResult getAlias(Attribute attribute, raw_ostream &name) const override {
    if (!isa<LayoutAttr>(attribute))
      return AliasResult::NoAlias;
    name << "layout";
    return AliasResult::FinalAlias;
  }
};
} // namespace

void TileDialect::initialize() {
  getContext()->loadDialect<arith::ArithDialect>();
  addInterfaces<Aliases>();
  addTypes<
#define GET_TYPEDEF_LIST
#include "TileTypes.cpp.inc"
      >();
  addAttributes<
#define GET_ATTRDEF_LIST
#include "TileAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "TileOps.cpp.inc"
      >();
}

Operation *TileDialect::materializeConstant(OpBuilder &builder, Attribute value, Type type,
                                            Location loc) {
  return arith::ConstantOp::materialize(builder, value, type, loc);
}

void AllocOp::getAsmResultNames(OpAsmSetValueNameFn name) { name(getResult(), getLabel()); }
void AllocBarriersOp::getAsmResultNames(OpAsmSetValueNameFn name) { name(getResult(), getLabel()); }

ParseResult KernelOp::parse(OpAsmParser &parser, OperationState &state) {
  Builder &builder = parser.getBuilder();
  StringAttr name;
  SmallVector<OpAsmParser::Argument> arguments;
  SmallVector<int64_t> grid;
  int64_t threads;
  auto parseSize = [&]() -> ParseResult {
    grid.push_back(-1);
    return succeeded(parser.parseOptionalQuestion()) ? success() : parser.parseInteger(grid.back());
  };
  Region *body = state.addRegion();
  if (parser.parseSymbolName(name, "sym_name", state.attributes) ||
      parser.parseArgumentList(arguments, Delimiter::Paren, /*allowType=*/true, /*allowAttrs=*/true) ||
      parser.parseKeyword("threads") || parser.parseLParen() || parser.parseInteger(threads) ||
      parser.parseRParen() || parser.parseKeyword("grid") ||
      parser.parseCommaSeparatedList(Delimiter::Paren, parseSize) ||
      parser.parseOptionalAttrDictWithKeyword(state.attributes) ||
      parser.parseRegion(*body, arguments))
    return failure();
  if (body->empty())
    body->emplaceBlock();
  SmallVector<Attribute> attributes;
  for (auto &argument : arguments)
    attributes.push_back(argument.attrs ? argument.attrs : builder.getDictionaryAttr({}));
  state.addAttribute("threads", builder.getI64IntegerAttr(threads));
  state.addAttribute("grid", builder.getDenseI64ArrayAttr(grid));
  state.addAttribute("arg_attrs", builder.getArrayAttr(attributes));
  return success();
}

void KernelOp::print(OpAsmPrinter &printer) {
  printer << " ";
  printer.printSymbolName(getSymName());
  printer << "(";
  llvm::interleaveComma(getRegion().getArguments(), printer, [&](BlockArgument argument) {
    auto attributes = cast<DictionaryAttr>(getArgAttrs()[argument.getArgNumber()]);
    printer.printRegionArgument(argument, attributes.getValue());
  });
  printer << ") threads(" << getThreads() << ") grid(";
  llvm::interleaveComma(getGrid(), printer, [&](int64_t size) {
    printer << (size < 0 ? "?" : std::to_string(size));
  });
  printer << ")";
  printer.printOptionalAttrDictWithKeyword((*this)->getAttrs(), getAttributeNames());
  printer << " ";
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false);
}

ParseResult ParallelOp::parse(OpAsmParser &parser, OperationState &state) {
  Builder &builder = parser.getBuilder();
  SmallVector<OpAsmParser::Argument> arguments;
  if (parser.parseArgumentList(arguments, Delimiter::Paren) || parser.parseKeyword("in"))
    return failure();
  Attribute shape = DenseI64ArrayAttr::parse(parser, {});
  if (!shape)
    return failure();
  int64_t rank = arguments.size();
  for (auto &argument : arguments)
    argument.type = builder.getI32Type();

  SmallVector<Attribute> maps;
  auto parseAccess = [&](RankedTensorType &type) -> ParseResult {
    SmallVector<int64_t> map;
    auto parseDimension = [&]() -> ParseResult {
      SMLoc start = parser.getCurrentLocation();
      int64_t zero = 0;
      Operand index;
      map.push_back(-1);
      if (parser.parseOptionalInteger(zero).has_value() && zero == 0)
        return success();
      if (zero == 0 && parser.parseOperand(index))
        return failure();
      for (int64_t dim = 0; dim < rank; ++dim)
        if (arguments[dim].ssaName.name == index.name)
          map.back() = dim;
      return map.back() < 0 ? parser.emitError(start, "expected a loop variable or 0") : success();
    };
    if (parser.parseCommaSeparatedList(Delimiter::Square, parseDimension))
      return failure();
    maps.push_back(builder.getDenseI64ArrayAttr(map));
    return parser.parseColonType(type);
  };
  auto parseInput = [&]() -> ParseResult {
    OpAsmParser::Argument element;
    Operand input;
    RankedTensorType type;
    if (parser.parseArgument(element) || parser.parseEqual() || parser.parseOperand(input) ||
        parseAccess(type))
      return failure();
    element.type = type.getElementType();
    arguments.push_back(element);
    return parser.resolveOperand(input, type, state.operands);
  };
  auto parseOutput = [&]() -> ParseResult {
    RankedTensorType type;
    if (parseAccess(type))
      return failure();
    state.addTypes(type);
    return success();
  };
  Region *body = state.addRegion();
  if ((succeeded(parser.parseOptionalKeyword("ins")) &&
       parser.parseCommaSeparatedList(Delimiter::Paren, parseInput)) ||
      (succeeded(parser.parseOptionalKeyword("outs")) &&
       parser.parseCommaSeparatedList(Delimiter::Paren, parseOutput)) ||
      parser.parseOptionalAttrDictWithKeyword(state.attributes) ||
      parser.parseRegion(*body, arguments))
    return failure();
  ensureTerminator(*body, builder, state.location);
  state.addAttribute("shape", shape);
  state.addAttribute("maps", builder.getArrayAttr(maps));
  return success();
}

void ParallelOp::print(OpAsmPrinter &printer) {
  auto arguments = getRegion().getArguments();
  size_t rank = getShape().size(), next = 0;
  printer << " (";
  printer.printOperands(arguments.take_front(rank));
  printer << ") in ";
  getShapeAttr().print(printer);
  auto printAccess = [&](Value tile) {
    printer << "[";
    llvm::interleaveComma(cast<DenseI64ArrayAttr>(getMaps()[next++]).asArrayRef(), printer,
                          [&](int64_t dim) { dim < 0 ? printer << "0" : printer << arguments[dim]; });
    printer << "] : " << tile.getType();
  };
  if (!getInputs().empty()) {
    printer << " ins(";
    llvm::interleaveComma(getInputs(), printer, [&](Value input) {
      printer << arguments[rank + next] << " = " << input;
      printAccess(input);
    });
    printer << ")";
  }
  if (!getOutputs().empty()) {
    printer << " outs(";
    llvm::interleaveComma(getOutputs(), printer, printAccess);
    printer << ")";
  }
  printer.printOptionalAttrDictWithKeyword((*this)->getAttrs(), {"shape", "maps"});
  printer << " ";
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false, !getOutputs().empty());
}
