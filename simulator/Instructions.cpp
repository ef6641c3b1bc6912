// Parses instructions, which are most of a module. ptx/parser.py parses all that is around them.

#include "Scanner.h"

namespace tilewright::sim {
namespace {

constexpr int64_t kMaxOpcodeCharacters = 512;

class InstructionReader {
public:
  /// `syntax` and `constants` are those modules of tilewright.sim.ptx.
  InstructionReader(nb::object tokens, nb::handle syntax, nb::object constants, int maxNesting)
      : tokens(tokens), scanner(nb::cast<Scanner &>(tokens)), constants(constants),
        Instruction(ATTR(syntax, Instruction)), Name(ATTR(syntax, Name)),
        Group(ATTR(syntax, Group)), Address(ATTR(syntax, Address)), Text(ATTR(syntax, Text)),
        maxNesting(maxNesting) {}

  void read(nb::list body, nb::handle scope, nb::handle loc, nb::handle usedBytes) {
    do {
      body.append(instruction(scope, loc, std::exchange(usedBytes, nb::handle(Py_None))));
    } while (scanner.is("@") || (isLetter(scanner.first()) && !scanner.is(":", 1)));
  }

  nb::object term(int depth) {
    if (scanner.isName())
      return named();
    if (scanner.accept("[")) {
      nb::object base = scanner.isName() ? plainName() : nb::none();
      nb::object offset = base.is_none() ? ATTR(constants, read_integer)(tokens) : readOffset();
      nb::tuple extra = scanner.accept(",") ? terms(depth + 1) : nb::tuple();
      expect("]");
      return Address(base, offset, extra);
    }
    if (scanner.is("{") || (scanner.is("(") && (scanner.isName(1) || scanner.is(")", 1)))) {
      const char *closing = scanner.is("{") ? "}" : ")";
      scanner.take();
      return Group(enclosed(closing, depth + 1));
    }
    if (scanner.is("!") && scanner.isName(1)) {
      scanner.take();
      return Name(scanner.word(scanner.take()), true);
    }
    if (scanner.isNumber() && !scanner.isOperator(1))
      return shared([&](nb::handle) { return ATTR(constants, read_number)(tokens); });
    if (scanner.first() == '"')
      return Text(ATTR(constants, read_string)(tokens));
    return ATTR(constants, read_expression)(tokens);
  }

private:
  nb::object instruction(nb::handle scope, nb::handle loc, nb::handle usedBytes) {
    Scanner::Place start = scanner.peek().start;
    nb::object guard = nb::none();
    if (scanner.accept("@")) {
      bool isNegated = scanner.accept("!");
      guard = Name(ATTR(tokens, name)(), isNegated);
    }
    if (!isLetter(scanner.first()))
      raise(ATTR(tokens, expected)("an instruction"));
    nb::object opcode = scanner.word(scanner.take());
    while (scanner.first() == '.' && int64_t(nb::len(opcode)) <= kMaxOpcodeCharacters)
      opcode = opcode + scanner.word(scanner.take());
    if (int64_t(nb::len(opcode)) > kMaxOpcodeCharacters)
      scanner.fail(nb::str("an opcode has at most {} characters").format(kMaxOpcodeCharacters),
                   start);
    opcode = nb::borrow(PyDict_SetDefault(opcodes.ptr(), opcode.ptr(), opcode.ptr()));
    nb::tuple operands = enclosed(";", 0);
    return Instruction(opcode, operands, guard, scope, loc, start.line,
                       start.at - start.lineStart + 1, usedBytes);
  }

  nb::object named() {
    if (scanner.is("|", 1)) {
      nb::object first = plainName();
      scanner.take();
      return Group(nb::make_tuple(first, Name(ATTR(tokens, name)())));
    }
    if (!scanner.is("+", 1) && !scanner.is("-", 1))
      return plainName();
    nb::object text = scanner.word(scanner.take());
    return Name(text, false, readOffset());
  }

  nb::object plainName() {
    return shared([&](nb::handle text) { return scanner.take(), Name(text); });
  }

  /// The term that the next token stands for. `read` takes it the first time.
  template <class Read> nb::object shared(Read read) {
    nb::object text = scanner.word(scanner.peek());
    if (PyObject *known = PyDict_GetItem(plainTerms.ptr(), text.ptr()))
      return scanner.take(), nb::borrow(known);
    nb::object made = read(text);
    plainTerms[text] = made;
    return made;
  }

  nb::object readOffset() {
    return scanner.is("+") || scanner.is("-") ? ATTR(constants, read_integer)(tokens) : nb::int_(0);
  }

  nb::tuple terms(int depth) {
    if (depth > maxNesting)
      raise(ATTR(tokens, too_deep)());
    nb::list items;
    do {
      items.append(term(depth));
    } while (scanner.accept(","));
    return nb::tuple(items);
  }

  nb::tuple enclosed(const char *closing, int depth) {
    nb::tuple items = scanner.is(closing) ? nb::tuple() : terms(depth);
    expect(closing);
    return items;
  }

  void expect(const char *word) {
    if (!scanner.accept(word))
      ATTR(tokens, expect)(word);
  }

  nb::object tokens;
  Scanner &scanner;
  nb::object constants, Instruction, Name, Group, Address, Text;
  nb::dict plainTerms, opcodes;
  int maxNesting;
};

} // namespace

void bindInstructions(nb::module_ &module) {
  using namespace nb::literals;
  nb::class_<InstructionReader>(module, "InstructionReader")
      .def(nb::init<nb::object, nb::handle, nb::object, int>())
      .def("read", &InstructionReader::read, "body"_a, "scope"_a, "loc"_a.none(),
           "used_bytes"_a.none())
      .def("term", [](InstructionReader &self) { return self.term(0); });
}

} // namespace tilewright::sim
