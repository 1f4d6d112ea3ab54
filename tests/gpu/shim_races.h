// Finds races from a summary of the accesses to each word, whatever order the threads ran in.
//
// Blocks run one after another, and an epoch is the part of one block between two barriers. Two
// accesses are unordered if they are by two blocks, or by two threads in one epoch.
#include <stdlib.h>

namespace shim {
// A store over a different value that was stored before. Another thread's store cannot equal both.
constexpr unsigned REWRITE = 16;
constexpr unsigned EPOCH_BITS = 28;

// Sets of kinds of access. The owner is the epoch's first thread to do more than a volatile load.
// That makes one owner enough: what races with any other thread races with the owner too.
struct History {
  unsigned long long epoch : EPOCH_BITS, owner : 10, other : 10;
  unsigned long long by_owner : 5, by_others : 5, before_barrier : 5, watched_by_another_block : 1;

  unsigned kinds() const { return by_owner | by_others | before_barrier; }
};

// Histories are made on first use, for words, and split when something narrower comes.
constexpr size_t PAGE = 16 << 10;
struct Page {
  History* histories;
  unsigned grain;  // each covers 2**grain bytes
};

enum Space { READ_ONLY, GLOBAL, SHARED, LOCAL };

struct Region {
  char* start;
  size_t size;
  Space space;
  unsigned parameter;     // the first that points into it
  unsigned first_sector;  // in a numbering of all the launch's sectors
  Page* pages;
};

static unsigned epoch, first_epoch_of_block, *first_epochs;
static bool has_raced, has_read_unwritten;

static void begin_epoch() {
  if (++epoch >> EPOCH_BITS) report("too many blocks and barriers for the shim"), abandon();
}

static const char* name_of(unsigned kinds) {
  if (kinds & (STORE | REWRITE)) return "a store";
  return kinds & ATOMIC ? "an atomic" : kinds & LOAD ? "a load" : "a volatile load";
}

__attribute__((cold, noinline)) static void report_race(const Region& region, size_t offset,
                                                        unsigned kind, unsigned clashes,
                                                        History past) {
  if (has_raced) return;
  has_raced = true;
  unsigned past_block = block;
  while (first_epochs[past_block] > past.epoch) past_block++;
  bool is_owner = past_block == block && past.owner == current->number;
  char rival[64], place[64] = "shared memory";
  if (unsigned kinds = is_owner ? 0 : past.by_owner & clashes)
    sprintf(rival, "%s by thread %u of block %u", name_of(kinds), (unsigned)past.owner, past_block);
  else if (unsigned kinds = past.by_others & clashes)
    sprintf(rival, "%s by thread %u of block %u", name_of(kinds), (unsigned)past.other, past_block);
  else if (past_block != block)
    sprintf(rival, "%s by block %u", name_of(past.kinds() & clashes), past_block);
  else
    sprintf(rival, "a volatile load by another block");
  if (region.space != SHARED)
    sprintf(place, "global memory, at byte %zu of parameter %u's allocation", offset,
            region.parameter);
  report("race between %s and %s by thread %u of block %u, in %s", rival, name_of(kind),
         current->number, block, place);
}

__attribute__((cold, noinline)) static void report_unwritten(unsigned kind) {
  if (has_read_unwritten) return;
  has_read_unwritten = true;
  report("%s by thread %u of block %u reads shared memory that the block has not written",
         name_of(kind), current->number, block);
}

// Stores of one value do not race with each other. A load races with a store of any value, so
// this cannot excuse a load and a store that should have been one atomic.
constexpr unsigned clashes_of(unsigned kind, bool changes) {
  if (kind == STORE) return LOAD | VOLATILE_LOAD | ATOMIC | REWRITE | (changes ? STORE : 0);
  return STORE | (kind == LOAD ? ATOMIC : kind == ATOMIC ? LOAD : 0);
}

SHIM_INLINE void record(Region& region, size_t offset, unsigned kind, bool changes) {
  Page& page = region.pages[offset / PAGE];
  History &kept = page.histories[offset % PAGE >> page.grain], past = kept;
  unsigned clashes = clashes_of(kind, changes), thread = current->number;
  if (past.epoch != epoch) {
    History fresh = {epoch, thread};
    if (past.epoch >= first_epoch_of_block) {
      fresh.before_barrier = past.kinds();
      fresh.watched_by_another_block = past.watched_by_another_block;
    } else if (past.epoch && region.space != SHARED) {
      if (past.kinds() & clashes) report_race(region, offset, kind, clashes, past);
      if (past.kinds() != VOLATILE_LOAD) return;  // that block stays the owner
      fresh.watched_by_another_block = true;
    }
    past = fresh;
  }
  if (kind != STORE && region.space == SHARED && !(past.kinds() & STORE)) report_unwritten(kind);
  unsigned rivals = past.owner == thread ? past.by_others : past.by_owner;
  if (rivals & clashes || (kind == STORE && past.watched_by_another_block))
    report_race(region, offset, kind, clashes, past);
  if (changes && past.before_barrier & STORE) past.before_barrier |= REWRITE;
  if (past.owner == thread) {
    past.by_owner |= changes && past.by_owner & STORE ? STORE | REWRITE : kind;
  } else if (past.by_owner == VOLATILE_LOAD) {
    past.other = past.owner, past.by_others = VOLATILE_LOAD;
    past.owner = thread, past.by_owner = kind;
  } else {
    if (kind != VOLATILE_LOAD || !past.by_others) past.other = thread;
    past.by_others |= kind;
  }
  kept = past;
}

__attribute__((noinline)) static void refine(Page& page, size_t access_size) {
  unsigned grain = access_size < 4 ? access_size / 2 : 2;
  auto finer = (History*)calloc(PAGE >> grain, sizeof(History));
  if (!finer) report("no memory for the race detector"), abandon();
  for (size_t n = 0; page.histories && n < PAGE >> grain; n++)
    finer[n] = page.histories[n >> (page.grain - grain)];
  free(page.histories);
  page = {finer, grain};
}

static void make_pages(Region& region) {
  region.pages = (Page*)calloc(region.size / PAGE + 1, sizeof(Page));
}

static void free_pages(Region& region) {
  for (size_t n = 0; n <= region.size / PAGE; n++) free(region.pages[n].histories);
  free(region.pages);
}

// A store is announced before it happens, so its value is known only at the thread's next step.
static struct {
  Region* region;
  size_t offset, size;
  char old[32];
} last_store;

__attribute__((noinline)) static void record_last_store() {
  auto& [region, offset, size, old] = last_store;
  for (size_t step = 1 << region->pages[offset / PAGE].grain, n = 0; n < size; n += step) {
    bool changes = false;
    for (size_t byte = n; byte < n + step; byte++)
      changes |= old[byte] != region->start[offset + byte];
    record(*region, offset + n, STORE, changes);
  }
  region = nullptr;
}

SHIM_INLINE void finish_store() {
  if (last_store.region) record_last_store();
}

SHIM_INLINE void check_for_races(Region& region, size_t offset, size_t size, Kind kind) {
  finish_store();
  Page& page = region.pages[offset / PAGE];
  if (!page.histories || size >> page.grain == 0) refine(page, size);
  if (kind == STORE) {
    last_store.region = &region, last_store.offset = offset, last_store.size = size;
    memcpy(last_store.old, region.start + offset, size);
    return;
  }
  for (size_t n = 0; n < size; n += 1 << page.grain) record(region, offset + n, kind, false);
}
}  // namespace shim
