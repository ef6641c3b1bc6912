// Carries a call to Python: to this process's own, or else to a server that it starts. The server
// reaches the program's memory by asking for it. process.py has the other end.

#include "Standin.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <pthread.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

using standin::Registration;
using standin::Word;

namespace {

struct Call {
  char name[80];
  Word thread, registrations, registrationCount, arguments[16];
};

struct Request {
  enum Kind : Word { Return, Read, Write, Invoke, Map, Unmap } kind;
  Word words[4];
};

using Handler = Word (*)(const Call *);

constexpr Word kMaxRegistrations = 1 << 22;
// Past standard error, which the server shares.
constexpr int kServerSocket = 3;

Handler handler;
Registration *registrations;
Word registrationCount;
pthread_mutex_t registering = PTHREAD_MUTEX_INITIALIZER;
pthread_mutex_t calling = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
int server = -1;
pid_t client;

[[noreturn]] void fail(const char *what) {
  fprintf(stderr, "tilewright check: %s\n", what);
  _exit(2);
}

template <typename Transfer> void transfer(Transfer some, const void *data, Word size) {
  for (char *at = (char *)data, *end = at + size; at < end;) {
    ssize_t count = some(server, at, end - at, MSG_NOSIGNAL);
    if (count > 0)
      at += count;
    else if (count == 0 || errno != EINTR)
      fail(errno == EFAULT ? "a CUDA call was given memory that it may not access"
                           : "the simulator has stopped");
  }
}

Word map(Word size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  return address == MAP_FAILED ? 0 : (Word)address;
}

void startServer() {
  char *python = getenv("TILEWRIGHT_PYTHON");
  if (!python)
    fail("this stand-in for CUDA needs the environment variables that the command sets");
  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets))
    fail(strerror(errno));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, sockets[1], kServerSocket);
  // It forks, or a program that waits for all its children would wait for ever. And no file in the
  // program's folder may take the place of a module.
  const char *code = "import os, sys; program = os.getppid(); os.fork() and os._exit(0);"
                     "sys.path[:] = filter(None, sys.path);"
                     "from tilewright.standins.cuda.server import serve; serve(program)";
  char *words[] = {python, (char *)"-c", (char *)code, nullptr};
  pid_t child;
  if (posix_spawn(&child, python, &actions, nullptr, words, environ))
    fail("cannot start the simulator");
  posix_spawn_file_actions_destroy(&actions);
  close(sockets[1]);
  waitpid(child, nullptr, 0);
  server = sockets[0], client = getpid();
}

Word reply(Word value) {
  transfer(send, &value, sizeof value);
  return value;
}

bool isMapped(Word address, Word size) {
  Word offset = address % getpagesize();
  return msync((void *)(address - offset), size + offset, MS_ASYNC) == 0;
}

Word askServer(const Call &call) {
  // A child of fork gets a simulator of its own.
  if (client != getpid())
    startServer();
  // Kernels print too.
  fflush(stdout);
  transfer(send, &call, sizeof call);
  for (;;) {
    Request request;
    transfer(recv, &request, sizeof request);
    auto [a, b, c, d] = request.words;
    switch (request.kind) {
    case Request::Return:
      return a;
    case Request::Read:
      if (reply(isMapped(a, b)))
        transfer(send, (void *)a, b);
      break;
    case Request::Write:
      if (reply(isMapped(a, b)))
        transfer(recv, (void *)a, b);
      break;
    case Request::Invoke: {
      // CUDA forbids calls from a host function, and the server could not tell one from a reply.
      int socket = server;
      server = -1;
      ((void (*)(Word, Word, Word))a)(b, c, d);
      server = socket;
      reply(0);
      break;
    }
    case Request::Map:
      reply(map(a));
      break;
    case Request::Unmap:
      reply(munmap((void *)a, b));
      break;
    }
  }
}

} // namespace

/// From now on `function` gets the calls of this process.
EXPORT void tilewright_handle_calls(Handler function) { handler = function; }

EXPORT Word tilewright_ignore_call(const Call *) { return 0; }

void standin::remember(const Registration &registration) {
  pthread_mutex_lock(&registering);
  // They never move, since Python may be reading the earlier ones.
  if (!registrations)
    registrations = (Registration *)map(kMaxRegistrations * sizeof registration);
  if (!registrations || registrationCount == kMaxRegistrations)
    fail("there is no room for the program's kernels");
  registrations[registrationCount] = registration;
  __atomic_add_fetch(&registrationCount, 1, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&registering);
}

Word standin::forward(const char *name, Word first, va_list rest) {
  static Word threads;
  static thread_local Word thread = __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED);
  Call call = {};
  strncpy(call.name, name, sizeof call.name - 1);
  call.thread = thread;
  call.registrationCount = __atomic_load_n(&registrationCount, __ATOMIC_ACQUIRE);
  call.registrations = (Word)registrations;
  // Words past the last argument are whatever the caller's frame holds.
  for (Word &argument : call.arguments)
    argument = &argument == call.arguments ? first : va_arg(rest, Word);
  // Python has its own lock, which a thread can wait for while another needs the interpreter's.
  if (handler)
    return handler(&call);
  pthread_mutex_lock(&calling);
  if (server < 0 && client == getpid())
    fail("a host function of a stream called CUDA, which is not permitted");
  Word result = askServer(call);
  pthread_mutex_unlock(&calling);
  return result;
}
