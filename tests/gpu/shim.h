// What CUDA gives a kernel, for g++. The kernel is compiled with -fsanitize=thread, which reports
// each load and store to shim_runtime.cc; that file also defines all that is only declared here.
#include <math.h>
#include <string.h>

namespace shim {
enum Kind : unsigned { LOAD = 1, STORE = 2, VOLATILE_LOAD = 4, ATOMIC = 8 };
struct Index { unsigned x; };
struct Fragment { float c[4]; unsigned a[4], b[2]; };
using Site = const void*;  // an instruction of a kernel

__attribute__((const)) Index thread_index(), block_index();
void access(Site, const void* address, size_t size, Kind);
unsigned long long shuffle(Site, unsigned members, unsigned long long value, int lane_mask);
void multiply_tf32(Site, Fragment&), multiply_bfloat16(Site, Fragment&);
int launch(void (*kernel)(void**), void** given, unsigned blocks, unsigned threads,
           char* shared_start, char* shared_end);

// Follows the trips of a loop, which tell one execution of an instruction from the next.
class Loop {
  size_t outer;

 public:
  Loop();
  ~Loop();
  static void begin_trip();
};
}  // namespace shim

#define SHIM_SITE __builtin_return_address(0)
#define SHIM_UNWATCHED __attribute__((noinline, no_sanitize_thread))

void __syncthreads();
template <class T> T atomicAdd(T*, T);
template <class T> T atomicMax(T*, T);
template <class T> T atomicMin(T*, T);
template <class T> T atomicCAS(T*, T expected, T);
void atomic_add4(float*, float, float, float, float);

#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))

#ifndef SHIM_RUNTIME
#define __global__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define __align__(n) __attribute__((aligned(n)))
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define threadIdx shim::thread_index()
#define blockIdx shim::block_index()
#define for(...) \
  if (shim::Loop loop; false) {} else for (__VA_ARGS__) if (shim::Loop::begin_trip(); false) {} else

// The linker defines these if any kernel has shared memory.
extern "C" __attribute__((weak, visibility("hidden"))) char __start_shared_memory[],
    __stop_shared_memory[];

template <class T, int N> struct alignas(sizeof(T) * N) Vector { T e[N]; };

template <int N, class T> SHIM_UNWATCHED Vector<T, N> load_vector(const T* p) {
  shim::access(SHIM_SITE, p, sizeof(T) * N, shim::LOAD);
  return *(const Vector<T, N>*)p;
}

template <int N, class T> SHIM_UNWATCHED void store_vector(T* p, Vector<T, N> x) {
  shim::access(SHIM_SITE, p, sizeof x, shim::STORE);
  *(Vector<T, N>*)p = x;
}

template <class T> SHIM_UNWATCHED T __shfl_xor_sync(unsigned members, T x, int lane_mask) {
  unsigned long long bits = 0;
  memcpy(&bits, &x, sizeof x);
  bits = shim::shuffle(SHIM_SITE, members, bits, lane_mask);
  memcpy(&x, &bits, sizeof x);
  return x;
}

SHIM_UNWATCHED static void mma(float& c0, float& c1, float& c2, float& c3, float a0, float a1,
                               float a2, float a3, float b0, float b1) {
  shim::Fragment x = {
      {c0, c1, c2, c3},
      {__float_as_uint(a0), __float_as_uint(a1), __float_as_uint(a2), __float_as_uint(a3)},
      {__float_as_uint(b0), __float_as_uint(b1)}};
  shim::multiply_tf32(SHIM_SITE, x);
  c0 = x.c[0], c1 = x.c[1], c2 = x.c[2], c3 = x.c[3];
}

SHIM_UNWATCHED static void mma_bfloat16(float& c0, float& c1, float& c2, float& c3, unsigned a0,
                                        unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                                        unsigned b1) {
  shim::Fragment x = {{c0, c1, c2, c3}, {a0, a1, a2, a3}, {b0, b1}};
  shim::multiply_bfloat16(SHIM_SITE, x);
  c0 = x.c[0], c1 = x.c[1], c2 = x.c[2], c3 = x.c[3];
}

// The arguments are expressions that read the kernel's parameters from `given`.
#define LAUNCHER(name, ...)                                                                \
  SHIM_UNWATCHED static void call_##name(void** given) { name(__VA_ARGS__); }              \
  extern "C" int launch_##name(void** given, unsigned blocks, unsigned threads) {          \
    return shim::launch(call_##name, given, blocks, threads, __start_shared_memory,        \
                        __stop_shared_memory);                                             \
  }
#endif
