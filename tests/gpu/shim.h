// Runs CUDA source on one CPU thread. Where a kernel can wait for or race with its neighbours,
// each GPU thread is a fibre. Threads and blocks run backwards, to upset code that counts on order.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __shared__ static
#define __launch_bounds__(n)
#define __align__(n) __attribute__((aligned(n)))

namespace shim {
enum State { READY, WAITING, IN_WARP, DONE };
constexpr int MOST = 1024, STACK = 64 << 10;
static jmp_buf scheduler, fibres[MOST];  // swapcontext would make a system call at every switch
static bool started[MOST];
static State states[MOST];
static char stacks[MOST][STACK];
static void (*body)(void**);
static void** parameters;
static bool misaligned;
}  // namespace shim

static struct { unsigned x; } threadIdx, blockIdx;

static void pause_as(shim::State state) {
  shim::states[threadIdx.x] = state;
  if (!_setjmp(shim::fibres[threadIdx.x])) _longjmp(shim::scheduler, 1);
}
static void __syncthreads() { pause_as(shim::WAITING); }

template <class To, class From> To bits(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
static float __uint_as_float(unsigned x) { return bits<float>(x); }
static unsigned __float_as_uint(float x) { return bits<unsigned>(x); }
static double __longlong_as_double(long long x) { return bits<double>(x); }
static long long __double_as_longlong(double x) { return bits<long long>(x); }
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll

template <class T> T atomicAdd(T* p, T x) { T old = *p; *p = old + x; return old; }
static float atomicAdd(float* p, float x) {  // this one flushes subnormal numbers
  auto flushed = [](float y) { return fpclassify(y) == FP_SUBNORMAL ? copysignf(0, y) : y; };
  return std::exchange(*p, flushed(flushed(*p) + flushed(x)));
}
template <class T> T atomicMax(T* p, T x) { T old = *p; *p = old < x ? x : old; return old; }
template <class T> T atomicMin(T* p, T x) { T old = *p; *p = x < old ? x : old; return old; }
template <class T> T atomicCAS(T* p, T expected, T x) {
  pause_as(shim::READY);  // the others get in between this thread's load and its swap
  T old = *p;
  if (old == expected) *p = x;
  return old;
}

template <class T, int N> struct alignas(sizeof(T) * N) Vector { T e[N]; };
template <int N, class T> Vector<T, N> load_vector(const T* p) {
  Vector<T, N> x;
  shim::misaligned |= (size_t)p % sizeof x;
  memcpy(&x, p, sizeof x);
  return x;
}
template <int N, class T> void store_vector(T* p, Vector<T, N> x) {
  shim::misaligned |= (size_t)p % sizeof x;
  memcpy(p, &x, sizeof x);
}
static void atomic_add4(float* p, float a, float b, float c, float d) {
  shim::misaligned |= (size_t)p % 16;
  atomicAdd(p, a), atomicAdd(p + 1, b), atomicAdd(p + 2, c), atomicAdd(p + 3, d);
}

template <class T> T __shfl_xor_sync(unsigned, T x, int lane_mask) {
  static T offered[shim::MOST];
  offered[threadIdx.x] = x;
  pause_as(shim::IN_WARP);
  x = offered[threadIdx.x ^ lane_mask];
  pause_as(shim::IN_WARP);
  return x;
}

// Each mma takes the fragments that the PTX manual gives to each lane of a warp.
static float left_tiles[32][16][16], right_tiles[32][16][8];
static void multiply_tiles(float& c0, float& c1, float& c2, float& c3, int depth) {
  auto a = left_tiles[threadIdx.x / 32];
  auto b = right_tiles[threadIdx.x / 32];
  int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  pause_as(shim::IN_WARP);
  for (int k = 0; k < depth; k++) {
    c0 += a[group][k] * b[k][2 * member], c1 += a[group][k] * b[k][2 * member + 1];
    c2 += a[group + 8][k] * b[k][2 * member], c3 += a[group + 8][k] * b[k][2 * member + 1];
  }
  pause_as(shim::IN_WARP);
}

static void mma(float& c0, float& c1, float& c2, float& c3, float a0, float a1, float a2, float a3,
                float b0, float b1) {
  auto tf32 = [](float x) { return bits<float>((bits<unsigned>(x) + 0x1000) & ~0x1fffu); };
  auto a = left_tiles[threadIdx.x / 32];
  auto b = right_tiles[threadIdx.x / 32];
  int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  a[group][member] = tf32(a0), a[group + 8][member] = tf32(a1);
  a[group][member + 4] = tf32(a2), a[group + 8][member + 4] = tf32(a3);
  b[member][group] = tf32(b0), b[member + 4][group] = tf32(b1);
  multiply_tiles(c0, c1, c2, c3, 8);
}

static void mma_bfloat16(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1,
                         unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  auto a = left_tiles[threadIdx.x / 32];
  auto b = right_tiles[threadIdx.x / 32];
  int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  for (int half = 0; half < 2; half++) {
    auto part = [half](unsigned pair) { return bits<float>(pair >> 16 * half << 16); };
    int k = 2 * member + half;
    a[group][k] = part(a0), a[group + 8][k] = part(a1);
    a[group][k + 8] = part(a2), a[group + 8][k + 8] = part(a3);
    b[k][group] = part(b0), b[k + 8][group] = part(b1);
  }
  multiply_tiles(c0, c1, c2, c3, 16);
}

namespace shim {
template <class... Ts, size_t... N>
void unpack(void (*kernel)(Ts...), void** given, std::index_sequence<N...>) {
  kernel(*(Ts*)given[N]...);
}
template <class... Ts> void call(void (*kernel)(Ts...), void** given) {
  unpack(kernel, given, std::index_sequence_for<Ts...>());
}

static void fibre() {
  for (;;) {
    body(parameters);
    pause_as(DONE);
  }
}

__attribute__((noinline)) static void resume(unsigned n) {
  if (_setjmp(scheduler)) return;
  if (std::exchange(started[n], true)) _longjmp(fibres[n], 1);
  static ucontext_t first;
  getcontext(&first);
  first.uc_stack = {stacks[n], 0, STACK};
  makecontext(&first, fibre, 0);
  setcontext(&first);
}

// False if some threads left the kernel while others waited for them.
static bool run_block(unsigned threads) {
  for (unsigned n = 0; n < threads; n++) states[n] = READY;
  for (;;) {
    unsigned counts[4] = {};
    for (threadIdx.x = threads; threadIdx.x--;) {
      if (states[threadIdx.x] == READY) resume(threadIdx.x);
      counts[states[threadIdx.x]]++;
    }
    for (unsigned first = 0; first + 32 <= threads; first += 32) {
      unsigned arrived = 0;
      for (unsigned n = first; n < first + 32; n++) arrived += states[n] == IN_WARP;
      if (arrived < 32) continue;
      for (unsigned n = first; n < first + 32; n++) states[n] = READY, counts[READY]++;
    }
    if (counts[READY]) continue;
    if (counts[IN_WARP]) return false;
    if (counts[DONE]) return counts[DONE] == threads;
    for (unsigned n = 0; n < threads; n++) states[n] = READY;
  }
}

static int launch(void (*entry)(void**), void** given, unsigned blocks, unsigned threads, bool pauses) {
  body = entry, parameters = given, misaligned = false;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    if (pauses && !run_block(threads)) return 1;
    for (threadIdx.x = threads; !pauses && threadIdx.x--;) entry(given);
  }
  return 2 * misaligned;
}
}  // namespace shim

#define LAUNCHER(name, pauses)                                                         \
  extern "C" int launch_##name(void** given, unsigned blocks, unsigned threads) {      \
    return shim::launch([](void** x) { shim::call(name, x); }, given, blocks, threads, pauses); \
  }
