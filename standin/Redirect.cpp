// nvcc links the runtime statically by default, and then no preloaded library gets its calls. So
// the public functions of every copy of the runtime are overwritten with jumps to ours, before any
// of its code has run. A copy that is missed asks the driver for cuGetExportTable, which fails.

#include "Standin.h"

#include <cstring>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

using standin::Word;

namespace {

void jump(char *from, Word size, void *to) {
#ifdef __x86_64__
  // movabs $to, %rax; jmp *%rax. The few functions that are shorter only jump to another.
  unsigned char code[] = {0x48, 0xB8, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xE0};
  memcpy(code + 2, &to, sizeof to);
  char *page = from - (Word)from % getpagesize();
  Word length = from + sizeof code - page;
  if (size < sizeof code || mprotect(page, length, PROT_READ | PROT_WRITE | PROT_EXEC))
    return;
  memcpy(from, code, sizeof code);
  mprotect(page, length, PROT_READ | PROT_EXEC);
#endif
}

/// Section headers are not loaded, so nothing has checked them yet.
void redirect(const char *file, Word size, Word base) {
  auto fits = [&](Word offset, Word length) { return offset <= size && length <= size - offset; };
  auto *header = (const ElfW(Ehdr) *)file;
  if (!fits(0, sizeof *header) || !fits(header->e_shoff, header->e_shnum * sizeof(ElfW(Shdr))))
    return;
  auto *sections = (const ElfW(Shdr) *)(file + header->e_shoff);
  for (auto *table = sections; table < sections + header->e_shnum; ++table) {
    if ((table->sh_type != SHT_SYMTAB && table->sh_type != SHT_DYNSYM) ||
        table->sh_link >= header->e_shnum || !fits(table->sh_offset, table->sh_size))
      continue;
    const ElfW(Shdr) &strings = sections[table->sh_link];
    const char *names = file + strings.sh_offset;
    if (!strings.sh_size || !fits(strings.sh_offset, strings.sh_size) || names[strings.sh_size - 1])
      continue;
    auto *symbols = (const ElfW(Sym) *)(file + table->sh_offset);
    auto *end = symbols + table->sh_size / sizeof *symbols;
    auto nameOf = [&](const ElfW(Sym) *symbol) {
      bool isFunction = ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_shndx != SHN_UNDEF;
      return isFunction && symbol->st_name < strings.sh_size ? names + symbol->st_name : "";
    };
    // A program's own function may be called cudaSomething, but only the runtime has this one.
    const char mark[] = "__cudaRegisterFatBinary";
    bool isRuntime = false;
    if (memmem(names, strings.sh_size, mark, sizeof mark))
      for (auto *symbol = symbols; symbol < end && !isRuntime; ++symbol)
        isRuntime = !strcmp(nameOf(symbol), mark);
    for (auto *symbol = symbols; isRuntime && symbol < end; ++symbol) {
      const char *name = nameOf(symbol);
      if (strncmp(name, "cuda", 4) && strncmp(name, "__cuda", 6))
        continue;
      char *function = (char *)(base + symbol->st_value);
      if (void *ours = standin::entry(name); ours && ours != function)
        jump(function, symbol->st_size, ours);
    }
  }
}

void redirect(const link_map &object) {
  int descriptor = open(*object.l_name ? object.l_name : "/proc/self/exe", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0)
    return;
  struct stat status = {};
  fstat(descriptor, &status);
  void *file = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  close(descriptor);
  if (file == MAP_FAILED)
    return;
  redirect((const char *)file, status.st_size, object.l_addr);
  munmap(file, status.st_size);
}

// A library's constructors may call a runtime that is in the executable, whose own run last.
__attribute__((constructor)) void redirectExecutable() { redirect(*_r_debug.r_map); }

} // namespace

/// The C library's start-up code calls this from each library, just before its constructors.
EXPORT void __gmon_start__() {
  Dl_info info;
  link_map *caller = nullptr, *self = nullptr;
  dladdr1(__builtin_return_address(0), &info, (void **)&caller, RTLD_DL_LINKMAP);
  dladdr1((void *)&redirectExecutable, &info, (void **)&self, RTLD_DL_LINKMAP);
  if (caller && caller != self && *caller->l_name)
    redirect(*caller);
}
