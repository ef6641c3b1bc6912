#include "Scanner.h"

#include <algorithm>

namespace tilewright::sim {
namespace {

bool isDigit(Py_UCS4 c) { return c >= '0' && c <= '9'; }
bool isHexDigit(Py_UCS4 c) { return isDigit(c) || ((c | 32) >= 'a' && (c | 32) <= 'f'); }
bool isInWord(Py_UCS4 c) { return isLetter(c) || isDigit(c) || c == '_'; }
bool startsName(Py_UCS4 c) { return isLetter(c) || c == '_' || c == '$' || c == '%'; }

} // namespace

Scanner::Scanner(nb::str text, nb::tuple start, nb::object error)
    : text(text), error(error), length(PyUnicode_GetLength(text.ptr())),
      cursor{integer(start[0]), integer(start[1]), integer(start[2])} {
  require(cursor.at >= 0 && cursor.at <= length, "the place is outside the text");
  kind = PyUnicode_KIND(text.ptr());
  characters = PyUnicode_DATA(text.ptr());
}

bool Scanner::startsWith(int64_t index, std::string_view word) const {
  return std::all_of(word.begin(), word.end(), [&](char c) { return at(index++) == Py_UCS4(c); });
}

void Scanner::moveTo(int64_t index) {
  for (; cursor.at < index; ++cursor.at) {
    Py_UCS4 c = at(cursor.at);
    if (c == '\n' || (c == '\r' && at(cursor.at + 1) != '\n')) {
      ++cursor.line;
      cursor.lineStart = cursor.at + 1;
    }
  }
}

int64_t Scanner::endOfWord(int64_t index) const {
  while (isInWord(at(index)))
    ++index;
  return index;
}

/// The end of one space, comment or debug section, if one starts here. Of a note, only the mark
/// goes.
int64_t Scanner::endOfGap(int64_t index) const {
  Py_UCS4 c = at(index);
  if (c == ' ' || (c >= '\t' && c <= '\r'))
    return index + 1;
  if (c == '.')
    return startsWith(index, ".section") && !isInWord(at(index + 8)) ? endOfSection(index) : index;
  if (startsWith(index, "//")) {
    if (startsWith(index, "//@sim") && !isInWord(at(index + 6)))
      return index + 6;
    while (index < length && at(index) != '\n' && at(index) != '\r')
      ++index;
  } else if (startsWith(index, "/*")) {
    for (int64_t end = index + 2; end < length; ++end)
      if (startsWith(end, "*/"))
        return end + 2;
  }
  return index;
}

int64_t Scanner::endOfSection(int64_t start) const {
  bool isOpen = false;
  for (int64_t index = start; index < length; ++index) {
    Py_UCS4 c = at(index);
    if (c == '}' || (c == '{' && std::exchange(isOpen, true)))
      return c == '}' && isOpen ? index + 1 : start;
    if (isOpen && startsWith(index, "//"))
      while (index < length && at(index) != '\n' && at(index) != '\r')
        ++index;
  }
  return start;
}

int64_t Scanner::endOfNumber(int64_t index) const {
  auto skip = [&](auto test) {
    while (test(at(index)))
      ++index;
  };
  Py_UCS4 base = at(index + 1) | 32;
  if (at(index) == '0' && (base == 'x' || base == 'f' || base == 'd' || base == 'b') &&
      isHexDigit(at(index + 2))) {
    index += 2;
    skip(isHexDigit);
  } else {
    skip(isDigit);
    index += at(index) == '.';
    skip(isDigit);
    int sign = at(index + 1) == '+' || at(index + 1) == '-';
    if ((at(index) | 32) == 'e' && isDigit(at(index + 1 + sign))) {
      index += 1 + sign;
      skip(isDigit);
    }
  }
  return index + (at(index) == 'U');
}

int64_t Scanner::endOfToken(int64_t start) const {
  Py_UCS4 c = at(start), next = at(start + 1);
  int64_t index = start + 1;
  bool isDirective = c == '.' && (isLetter(next) || next == '_');
  if (startsName(c) || isDirective) {
    while (isInWord(at(index)) || (at(index) == '$' && !isDirective))
      ++index;
    while (true) {
      int joint = at(index) == '.' && !isDirective ? 1 : 2 * startsWith(index, "::");
      if (!joint || !isInWord(at(index + joint)))
        return index;
      index = endOfWord(index + joint);
    }
  }
  if (isDigit(c) || (c == '.' && isDigit(next)))
    return endOfNumber(start);
  if (c == '"') {
    for (; index < length && at(index) != '\n'; index += 1 + (at(index) == '\\'))
      if (at(index) == '"')
        return index + 1;
    return start + 1;
  }
  bool isPair = ((c == '<' || c == '>') && next == c) || (c == '/' && next == '*');
  return std::min(start + 1 + isPair, length);
}

Scanner::Token Scanner::scan() {
  for (int64_t end; (end = endOfGap(cursor.at)) != cursor.at;)
    moveTo(end);
  Token token{cursor, endOfToken(cursor.at)};
  int64_t size = token.end - cursor.at;
  for (std::string_view opener : {"/*", "\"", ".section"})
    if (size == int64_t(opener.size()) && startsWith(cursor.at, opener))
      fail(nb::str("this `{}` is never closed").format(word(token)), cursor);
  if (at(cursor.at) == '"')
    moveTo(token.end);
  cursor.at = token.end;
  return token;
}

Scanner::Token Scanner::take() {
  Token token = peek();
  if (token.start.at == token.end)
    fail(nb::str("the text ends in the middle of a statement"), token.start);
  std::copy(tokens + 1, tokens + scanned, tokens);
  --scanned;
  return token;
}

bool Scanner::is(std::string_view word, int ahead) {
  const Token &token = peek(ahead);
  return token.end - token.start.at == int64_t(word.size()) && startsWith(token.start.at, word);
}

bool Scanner::isName(int ahead) { return startsName(first(ahead)); }
bool Scanner::isNumber() { return isDigit(at(peek().start.at + (first() == '.'))); }

bool Scanner::isOperator(int ahead) {
  Py_UCS4 c = first(ahead);
  return (c && c < 128 && std::strchr("*/+-&^|", c)) || is("<<", ahead) || is(">>", ahead);
}

nb::object Scanner::word(const Token &token) const {
  return owned(PyUnicode_Substring(text.ptr(), token.start.at, token.end));
}

nb::object Scanner::plainInteger() {
  int ahead = is("+");
  bool isNegative = is("-", ahead);
  Token digits = peek(ahead += isNegative);
  int64_t value = 0, count = digits.end - digits.start.at;
  if (count < 1 || count > 18 || (count > 1 && first(ahead) == '0'))
    return nb::none();
  for (int64_t index = digits.start.at; index < digits.end; ++index) {
    if (!isDigit(at(index)))
      return nb::none();
    value = 10 * value + (at(index) - '0');
  }
  if (isOperator(ahead + 1))
    return nb::none();
  for (; ahead >= 0; --ahead)
    take();
  return nb::int_(isNegative ? -value : value);
}

bool Scanner::skipBraces(int maxDepth) {
  for (int depth = 0; depth <= maxDepth && peek().start.at < length;) {
    depth += is("{") - is("}");
    take();
    if (depth <= 0)
      return !depth;
  }
  return false;
}

void Scanner::fail(nb::handle message, const Place &place) const {
  raise(error(message, place.line, place.at - place.lineStart + 1));
}

void bindScanner(nb::module_ &module) {
  using namespace nb::literals;
  nb::class_<Scanner>(module, "Scanner")
      .def(nb::init<nb::str, nb::tuple, nb::object>())
      .def("peek", [](Scanner &self) { return self.word(self.peek()); })
      .def("peek", [](Scanner &self, int ahead) { return self.word(self.peek(ahead != 0)); })
      .def("take", [](Scanner &self) { return self.word(self.take()); })
      .def("accept", [](Scanner &self, const char *word) { return self.accept(word); })
      .def("plain_integer", &Scanner::plainInteger)
      .def("plain_integers",
           [](Scanner &self, int64_t most) {
             nb::list values;
             while (most-- > 0 && self.is(",", 1)) {
               nb::object value = self.plainInteger();
               if (value.is_none())
                 break;
               values.append(value);
               self.take();
             }
             return values;
           })
      .def("skip_braces", &Scanner::skipBraces)
      .def("place",
           [](Scanner &self) {
             Scanner::Place place = self.peek().start;
             return nb::make_tuple(place.at, place.line, place.lineStart);
           })
      .def("position", [](Scanner &self) {
        Scanner::Place place = self.peek().start;
        return nb::make_tuple(place.line, place.at - place.lineStart + 1);
      });
}

} // namespace tilewright::sim
