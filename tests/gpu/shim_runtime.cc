// Runs the kernels that were compiled against shim.h, and sees each of their accesses.
//
// Blocks run one at a time, and so do warps between barriers. The lanes of a warp interleave: each
// gives way to the others between a load and its next store, which is where updates get lost.
#define SHIM_RUNTIME
#define SHIM_INLINE __attribute__((always_inline)) static inline
#include "shim.h"
#include "shim_threads.h"
#include "shim_races.h"
#include "shim_counts.h"
#include "shim_warps.h"

namespace shim {
static void (*kernel)(void**), **parameters, (*warp_operation)();
static Region regions[1024], nowhere, *recent_regions[256];
static unsigned region_count, sector_count;

Index thread_index() { return {current->number}; }
Index block_index() { return {block}; }

Loop::Loop() : outer(current->trips) {
  current->trips = (outer ^ outer >> 29 ^ 1) * 0xbf58476d1ce4e5b9;
}
Loop::~Loop() { current->trips = outer; }
void Loop::begin_trip() { current->trips += 0x94d049bb133111eb; }

SHIM_INLINE void pause_as(State state) {
  finish_store();
  current->state = state, current->has_loaded = false;
  switch_to(next_to_run());
}

SHIM_INLINE void give_way() {
  if (current->has_loaded) pause_as(READY);
}

[[noreturn]] __attribute__((cold, noinline)) static void refuse(Kind kind, size_t size,
                                                                const char* reason) {
  report("%s of %zu bytes by thread %u of block %u %s", name_of(kind), size, current->number, block,
         reason);
  abandon();
}

__attribute__((noinline)) static Region* find_region(const char* address, size_t size, Kind kind) {
  for (Region* x = regions; x < regions + region_count; x++)
    if (x->start <= address && address < x->start + x->size) return x;
  refuse(kind, size, "is outside the memory that the kernel was given");
}

SHIM_INLINE Region*& recent_region(Site site) { return recent_regions[(size_t)site / 4 % 256]; }

SHIM_INLINE void watch(Site site, const void* address, size_t size, Kind kind) {
  Region* region = recent_region(site);
  if ((size_t)address - (size_t)region->start >= region->size)
    region = recent_region(site) = find_region((char*)address, size, kind);
  if (region->space == LOCAL) return;
  size_t offset = (char*)address - region->start;
  if ((size_t)address & (size - 1)) refuse(kind, size, "is misaligned");
  if (offset + size > region->size) refuse(kind, size, "runs past the end of its memory");
  if (counts) join_request(site, *region, offset, size, kind);
  if (region->space == READ_ONLY) {  // nothing can race there
    if (kind & (STORE | ATOMIC)) refuse(kind, size, "changes memory that was given as const");
    return;
  }
  if (kind == STORE) give_way();
  if (kind & (LOAD | VOLATILE_LOAD)) current->has_loaded = true;
  check_for_races(*region, offset, size, kind);
}

void access(Site site, const void* address, size_t size, Kind kind) {
  if (size > SECTOR || size & (size - 1)) {  // only a copy of a local structure may be so
    if (find_region((char*)address, size, kind)->space == LOCAL) return;
    refuse(kind, size, "is not one instruction");
  }
  watch(site, address, size, kind);
}

template <Kind KIND> __attribute__((noinline)) static void watch_word(Site site, const void* p) {
  watch(site, p, 4, KIND);
}

// Most accesses are loads of words that cannot change, and repeat what the last lane did.
SHIM_INLINE void load_word(Site site, const void* address) {
  const Region& region = *recent_region(site);
  size_t offset = (size_t)address - (size_t)region.start;
  if (region.space != READ_ONLY || offset >= region.size / 4 * 4 || offset % 4)
    return watch_word<LOAD>(site, address);
  if (!counts) return;
  Request& x = *current->latest->successor;
  if (x.execution != execution(site) || has_current_lane(x)) return watch_word<LOAD>(site, address);
  add_lane(x, region, offset);
}

// It orders no accesses to memory, so the epoch goes on.
static void join_warp(Site site, void (*operation)(), void* operands) {
  warp_operation = operation, current->operands = operands, current->awaited = execution(site);
  pause_as(IN_WARP);
}

unsigned long long shuffle(Site site, unsigned members, unsigned long long value, int lane_mask) {
  if (~members) report("the shim shuffles only whole warps"), abandon();
  Shuffled x = {value, 0, (unsigned)lane_mask};
  join_warp(site, shuffle_lanes, &x);
  return x.taken;
}

void multiply_tf32(Site site, Fragment& x) { join_warp(site, multiply_fragments<1>, &x); }
void multiply_bfloat16(Site site, Fragment& x) { join_warp(site, multiply_fragments<2>, &x); }

static bool all_wait_together(const Thread* first, unsigned count) {
  for (const Thread* x = first; x < first + count; x++)
    if (x->state != first->state || x->awaited != first->awaited) return false;
  return true;
}

// Until each of its lanes has ended or reached a barrier.
static void run_warp(unsigned lanes) {
  for (Thread* x = warp; x < warp + lanes; x++)
    x->state = x->state == AT_BARRIER ? READY : UNSTARTED, x->latest = &no_request;
  for (;;) {
    bool any_in_warp = false;
    for (unsigned n = 0; n < lanes; n++)
      lanes_to_run |= (warp[n].state <= READY) << n, any_in_warp |= warp[n].state == IN_WARP;
    if (lanes_to_run) {
      switch_to(next_to_run());
    } else if (!any_in_warp) {
      return close_requests();
    } else if (lanes == WARP && all_wait_together(warp, WARP)) {
      warp_operation();
      for (unsigned n = 0; n < WARP; n++) warp[n].state = READY;
    } else {
      report("not all 32 lanes of warp %u of block %u reach a shuffle or mma", warp->number / WARP,
             block);
      abandon();
    }
  }
}

static void run_block(unsigned count) {
  first_epochs[block] = first_epoch_of_block = epoch + 1;
  do {
    begin_epoch();
    for (unsigned n = (count + WARP - 1) / WARP; n--;) {
      warp = threads + n * WARP;
      run_warp(count - n * WARP < WARP ? count - n * WARP : WARP);
    }
    if (!all_wait_together(threads, count))
      report("threads of block %u parted ways at a barrier", block), abandon();
  } while (threads->state != DONE);
}

static void run_fibre() {
  for (Context idle;;) {
    current->state = READY, current->trips = 0, current->has_loaded = false;
    kernel(parameters);
    finish_store();
    current->state = DONE, current->awaited = 0;
    current = next_to_run();
    if (current->state != UNSTARTED) leave(idle_fibres[idle_count++] = idle);
  }
}

int launch(void (*entry)(void**), void** given, unsigned blocks, unsigned count, char* shared_start,
           char* shared_end) {
  kernel = entry, parameters = given;
  failures[0] = epoch = lanes_to_run = has_raced = has_read_unwritten = 0;
  shared_start -= (size_t)shared_start % SECTOR;  // so that no access straddles two pages
  regions[region_count++] = {shared_start, size_t(shared_end - shared_start), SHARED};
  regions[region_count++] = {stacks[0], sizeof stacks, LOCAL};
  for (unsigned n = 0; n < region_count; n++) make_pages(regions[n]);
  for (Region*& x : recent_regions) x = &nowhere;
  first_epochs = (unsigned*)malloc(blocks * sizeof(unsigned));
  marks = counts ? (unsigned char*)calloc(sector_count + 1, 1) : nullptr;
  for (unsigned n = 0; n < count; n++) threads[n].number = n, threads[n].state = DONE;
  current = &scheduler;
  if (!__builtin_setjmp(exit_context))
    for (block = blocks; block--;) run_block(count);
  close_requests();
  while (region_count) free_pages(regions[--region_count]);
  free(first_epochs), free(marks);
  counts = nullptr, sector_count = 0, last_store.region = nullptr;
  return failures[0] != 0;
}

// These two prepare the next launch. An allocation starts on a sector.
extern "C" void shim_allow(char* start, size_t size, bool is_written, unsigned parameter) {
  regions[region_count++] = {start, size, is_written ? GLOBAL : READ_ONLY, parameter, sector_count};
  sector_count += (size + SECTOR - 1) / SECTOR;
}
extern "C" void shim_count_into(Counts* totals) { counts = totals; }
extern "C" const char* shim_failures() { return failures; }

template <class T> static T sum(T x, T y) { return x + y; }
static float sum(float x, float y) {  // atomics on float32 flush subnormal numbers
  auto flushed = [](float z) { return fabsf(z) < __FLT_MIN__ ? copysignf(0, z) : z; };
  return flushed(flushed(x) + flushed(y));
}
}  // namespace shim

void __syncthreads() {
  shim::current->awaited = shim::execution(SHIM_SITE);
  shim::pause_as(shim::AT_BARRIER);
}

template <class T> T atomicAdd(T* p, T x) {
  shim::watch(SHIM_SITE, p, sizeof x, shim::ATOMIC);
  T old = *p;
  *p = shim::sum(old, x);
  return old;
}

void atomic_add4(float* p, float a, float b, float c, float d) {
  shim::watch(SHIM_SITE, p, 16, shim::ATOMIC);
  p[0] = shim::sum(p[0], a), p[1] = shim::sum(p[1], b);
  p[2] = shim::sum(p[2], c), p[3] = shim::sum(p[3], d);
}

template <class T> T atomicMax(T* p, T x) {
  shim::access(SHIM_SITE, p, sizeof x, shim::ATOMIC);
  T old = *p;
  if (old < x) *p = x;
  return old;
}

template <class T> T atomicMin(T* p, T x) {
  shim::access(SHIM_SITE, p, sizeof x, shim::ATOMIC);
  T old = *p;
  if (x < old) *p = x;
  return old;
}

template <class T> T atomicCAS(T* p, T expected, T x) {
  shim::give_way();  // so that swaps do fail
  shim::access(SHIM_SITE, p, sizeof x, shim::ATOMIC);
  T old = *p;
  if (old == expected) *p = x;
  return old;
}

#define ATOMICS_ON(T)              \
  template T atomicAdd(T*, T);     \
  template T atomicMax(T*, T);     \
  template T atomicMin(T*, T);     \
  template T atomicCAS(T*, T, T);
ATOMICS_ON(int) ATOMICS_ON(unsigned) ATOMICS_ON(long long) ATOMICS_ON(unsigned long long)
template float atomicAdd(float*, float);
template double atomicAdd(double*, double);

// What -fsanitize=thread calls before each access.
#define HOOK(name, size, kind) \
  void __tsan_##name##size(void* p) { shim::access(SHIM_SITE, p, size, shim::kind); }
#define VOLATILE_HOOKS(size) \
  HOOK(volatile_read, size, VOLATILE_LOAD) HOOK(volatile_write, size, STORE)
#define HOOKS(size) HOOK(read, size, LOAD) HOOK(write, size, STORE) VOLATILE_HOOKS(size)

extern "C" {
HOOKS(1) HOOKS(2) VOLATILE_HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read4(void* p) { shim::load_word(SHIM_SITE, p); }
void __tsan_write4(void* p) { shim::watch_word<shim::STORE>(SHIM_SITE, p); }
void __tsan_read_range(void* p, size_t size) { shim::access(SHIM_SITE, p, size, shim::LOAD); }
void __tsan_write_range(void* p, size_t size) { shim::access(SHIM_SITE, p, size, shim::STORE); }
void __tsan_init() {}
}
