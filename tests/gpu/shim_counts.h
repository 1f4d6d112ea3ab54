// Gathers the accesses of a warp's lanes into the requests that hardware would make, and counts
// what those move. A request is one instruction in one trip of each loop around it, so lanes that
// part at a branch are taken to join again at its end.
namespace shim {
constexpr unsigned SECTOR = 32, BANKS = 32, BANK_WIDTH = 4;

struct Counts {  // as in shim.py
  unsigned long long requests, load_sectors, store_sectors, atomic_sectors, atomics;
  unsigned long long distinct_read, distinct_written, bank_conflicts;
};

struct Request {
  size_t execution;
  Request* successor;  // what the last lane here asked for next, and the next lane probably will
  Request *same_bucket, *made_next;
  unsigned lanes;
  unsigned short kind, size, is_shared, count;
  unsigned last_sector;
  unsigned places[WARP];  // `count` sectors of global memory, or each lane's offset in shared
};

static Counts* counts;        // null unless they are wanted
static unsigned char* marks;  // the kinds of access that each sector has had
static Request no_request = {0, &no_request}, *last_request = &no_request, *buckets[1 << 16];

static Request*& bucket_of(size_t execution) {
  return buckets[execution * 0x9e3779b97f4a7c15 >> 48];
}

__attribute__((noinline)) static Request* find_request(size_t execution, Kind kind, size_t size,
                                                       bool is_shared) {
  Request*& bucket = bucket_of(execution);
  for (Request* x = bucket; x; x = x->same_bucket)
    if (x->execution == execution) return x;
  if (!last_request->made_next) last_request->made_next = (Request*)calloc(1, sizeof(Request));
  if (!last_request->made_next) report("no memory for the counts"), abandon();
  Request* x = last_request = last_request->made_next;
  x->execution = execution, x->successor = &no_request, x->same_bucket = bucket;
  x->kind = kind, x->size = size, x->is_shared = is_shared;
  x->lanes = x->count = 0, x->last_sector = -1;
  return bucket = x;
}

SHIM_INLINE bool has_current_lane(const Request& x) {
  return x.lanes >> current->number % WARP & 1;
}

SHIM_INLINE void add_lane(Request& x, const Region& region, size_t offset) {
  unsigned lane = current->number % WARP;
  current->latest = &x, x.lanes |= 1u << lane;
  if (region.space == SHARED)
    x.places[lane] = offset;
  else if (unsigned sector = region.first_sector + offset / SECTOR; sector != x.last_sector)
    x.places[x.count++] = x.last_sector = sector;
}

SHIM_INLINE void join_request(Site site, Region& region, size_t offset, size_t size, Kind kind) {
  Request*& x = current->latest->successor;
  if (x->execution != execution(site))
    x = find_request(execution(site), kind, size, region.space == SHARED);
  if (has_current_lane(*x)) report("only `for` may repeat an access that is counted"), abandon();
  add_lane(*x, region, offset);
}

static bool is_among(unsigned value, const unsigned* values, unsigned count) {
  for (unsigned n = 0; n < count; n++)
    if (values[n] == value) return true;
  return false;
}

// The banks serve 128 bytes at a time: a warp's words, a half warp's pairs, or a quarter's fours.
// Each further word that those lanes want of one bank takes another pass.
static void count_shared(const Request& x) {
  unsigned shift = __builtin_ctz(x.size < BANK_WIDTH ? BANK_WIDTH : x.size);
  unsigned together = BANKS * BANK_WIDTH >> shift;
  for (unsigned first = 0; first < WARP; first += together) {
    unsigned wanted[BANKS][WARP], passes = 1;
    unsigned char depths[BANKS] = {};
    for (unsigned lane = first; lane < first + together; lane++) {
      unsigned unit = x.places[lane] >> shift, bank = unit & (together - 1);
      if (!(x.lanes >> lane & 1) || is_among(unit, wanted[bank], depths[bank])) continue;
      wanted[bank][depths[bank]++] = unit;
      if (depths[bank] > passes) passes = depths[bank];
    }
    counts->bank_conflicts += passes - 1;
  }
}

static void count_global(const Request& x) {
  unsigned use = x.kind == ATOMIC ? LOAD | STORE : x.kind == STORE ? STORE : LOAD;
  unsigned sectors = 0, lowest = -1;
  for (unsigned n = 0; n < x.count; n++) {
    unsigned sector = x.places[n], fresh = use & ~marks[sector];
    if (sector < lowest) lowest = sector;  // the usual case, which needs no search
    else if (is_among(sector, x.places, n)) continue;
    sectors++, marks[sector] |= use;
    counts->distinct_read += (fresh & LOAD) != 0, counts->distinct_written += (fresh & STORE) != 0;
  }
  counts->requests++;
  if (x.kind == ATOMIC)
    counts->atomic_sectors += sectors, counts->atomics += __builtin_popcount(x.lanes);
  else
    (x.kind == STORE ? counts->store_sectors : counts->load_sectors) += sectors;
}

// No lane can join a request once the whole warp has ended or reached a barrier.
static void close_requests() {
  for (Request* x = &no_request; x != last_request;) {
    x = x->made_next;
    x->is_shared ? count_shared(*x) : count_global(*x);
    bucket_of(x->execution) = nullptr, x->execution = 0;
  }
  last_request = no_request.successor = &no_request;
}
}  // namespace shim
