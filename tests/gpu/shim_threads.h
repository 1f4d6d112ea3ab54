// Threads run on fibres, all on one CPU thread. Only a thread that waits keeps a fibre to itself.
#include <stdarg.h>
#include <stdio.h>
#include <ucontext.h>

namespace shim {
constexpr unsigned WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK = (64 << 10) + 320;  // staggered, so that their tops share no cache set

enum State { UNSTARTED, READY, AT_BARRIER, IN_WARP, DONE };
using Context = void* [5];  // for __builtin_setjmp; swapcontext would make a system call
struct Request;

struct Thread {
  Context context;
  unsigned number;
  State state;
  bool has_loaded;  // something that may change, since it last gave way
  size_t trips;     // a hash of its trip in each loop around it
  size_t awaited;   // the execution of an instruction at which it waits
  void* operands;   // of the warp's operation at which it waits
  Request* latest;
};

static Thread threads[MOST_THREADS], scheduler = {{}, 0, READY}, *current, *warp;
static unsigned block, fibre_count, idle_count;
static void** idle_fibres[MOST_THREADS];
static unsigned lanes_to_run;  // in this round of the warp
alignas(64) static char stacks[MOST_THREADS][STACK];
static char failures[1024];

// The same number in all the threads that hardware would run this instruction for at once.
static size_t execution(Site site) { return current->trips + (size_t)site; }

// Threads run backwards, to upset code that counts on their order.
static Thread* next_to_run() {
  if (!lanes_to_run) return &scheduler;
  unsigned lane = WARP - 1 - __builtin_clz(lanes_to_run);
  lanes_to_run ^= 1u << lane;
  return warp + lane;
}

static void run_fibre();

[[noreturn]] __attribute__((noinline)) static void resume_current() {
  if (current->state != UNSTARTED) __builtin_longjmp(current->context, 1);
  if (idle_count) __builtin_longjmp(idle_fibres[--idle_count], 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[fibre_count++], 0, STACK};
  makecontext(&start, run_fibre, 0);
  setcontext(&start);
  __builtin_unreachable();
}

// Without noipa, callers would keep values in the registers that this seems to leave alone.
__attribute__((noipa)) static void leave(Context from) {
  if (!__builtin_setjmp(from)) resume_current();
}

static void switch_to(Thread* thread) {
  Thread* waiting = current;
  current = thread;
  leave(waiting->context);
}

// The launch will fail, with this line in its message.
__attribute__((cold, format(printf, 1, 2))) static void report(const char* format, ...) {
  size_t used = strlen(failures);
  va_list values;
  va_start(values, format);
  vsnprintf(failures + used, sizeof failures - used, format, values);
  va_end(values);
  strncat(failures, "\n", sizeof failures - 1 - strlen(failures));
}

static Context exit_context;

// Ends the launch at once. Its fibres are left in mid-kernel, so they must be made again.
[[noreturn]] __attribute__((cold, noinline)) static void abandon() {
  fibre_count = idle_count = 0;
  __builtin_longjmp(exit_context, 1);
}
}  // namespace shim
