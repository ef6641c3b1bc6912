// Splits PTX text into tokens, as far as they are asked for.

#pragma once

#include "Objects.h"

#include <string_view>

namespace tilewright::sim {

class Scanner {
public:
  /// A place in the text. Lines count from 1.
  struct Place {
    int64_t at, line, lineStart;
  };

  /// At the end of the text, a token is empty.
  struct Token {
    Place start;
    int64_t end;
  };

  /// `error` makes an exception of a message, a line and a column.
  Scanner(nb::str text, nb::tuple start, nb::object error);

  const Token &peek(int ahead = 0) {
    while (scanned <= ahead)
      tokens[scanned++] = scan();
    return tokens[ahead];
  }

  Token take();
  bool is(std::string_view word, int ahead = 0);
  bool accept(std::string_view word) { return is(word) && (take(), true); }

  /// The first character of a token, or zero at the end.
  Py_UCS4 first(int ahead = 0) { return at(peek(ahead).start.at); }
  bool isName(int ahead = 0);
  bool isNumber();
  bool isOperator(int ahead);

  nb::object word(const Token &token) const;
  nb::object plainInteger();
  bool skipBraces(int maxDepth);
  [[noreturn]] void fail(nb::handle message, const Place &place) const;

private:
  Py_UCS4 at(int64_t index) const {
    return index < length ? PyUnicode_READ(kind, characters, index) : 0;
  }
  bool startsWith(int64_t index, std::string_view word) const;
  void moveTo(int64_t index);
  int64_t endOfWord(int64_t index) const;
  int64_t endOfGap(int64_t index) const;
  int64_t endOfSection(int64_t index) const;
  int64_t endOfNumber(int64_t index) const;
  int64_t endOfToken(int64_t index) const;
  Token scan();

  nb::object text, error;
  int kind;
  const void *characters;
  int64_t length;
  Place cursor;
  Token tokens[4];
  int scanned = 0;
};

[[noreturn]] inline void raise(nb::handle exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

inline bool isLetter(Py_UCS4 c) { return (c | 32) >= 'a' && (c | 32) <= 'z'; }

} // namespace tilewright::sim
