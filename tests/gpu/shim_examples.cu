// Kernels whose faults and counts are known. Each takes floats to write, floats to read, a number,
// and which of its cases to run.
#define T threadIdx.x
#define B blockIdx.x

extern "C" __global__ void __launch_bounds__(256) sharing(
    float* y, const float* x, int n, int which) {
  if (which == 0) y[0] += 1;
  if (which == 1) atomicAdd(y, 1.f);
  if (which == 2) y[0] = 7;
  if (which == 3) y[0] = T + B;
  if (which == 4) y[0] = y[0] * 0;
  if (which == 5 && T == n) y[0] = 5;
  if (which == 5) y[0] = 7;
  if (which == 6 && T == n) y[1] = y[0];
  if (which == 7 && T == n) y[1] = *(volatile float*)y;
  if (which == 8 && T == n) y[0] = 0;
  if (which >= 6 && which <= 8) atomicAdd(y, 0.f);
  if (which == 9 && *(volatile float*)y == 0 && T == n && B == 0) y[0] = 1;
  if (which == 10) ((char*)y)[T] = T;
  if (which == 11 && T == 0) y[0] = 1;
  if (which == 11 && T == 1) ((char*)y)[n] = 2;
}

extern "C" __global__ void __launch_bounds__(256) passing(
    float* y, const float* x, int n, int which) {
  __shared__ float kept[64];
  float* through = n ? y + 128 + 64 * B * (which != 3) : kept;
  if (which != 4 || B) through[T] = x[T];
  if (which == 1 || which >= 3) __syncthreads();
  if (which == 2) __shfl_xor_sync(0xffffffffu, 0, 1);
  y[64 * B + T] = through[T ^ 1];
}

extern "C" __global__ void __launch_bounds__(256) faults(
    float* y, const float* x, int n, int which) {
  if (which == 0) load_vector<4>(x + n);
  if (which == 1) store_vector<2>(y + n, {});
  if (which == 2) atomic_add4(y + n, 1, 2, 3, 4);
  if (which == 3) y[T] = x[n];
  if (which == 4 && T < n) __shfl_xor_sync(0xffffffffu, 0, 1);
  if (which == 5 && T < n) __syncthreads();
  if (which == 5 && T >= n) __syncthreads();
}

extern "C" __global__ void __launch_bounds__(256) exchange(
    float* y, const float* x, int n, int which) {
  if (which == 0) y[T] = __shfl_xor_sync(0xffffffffu, x[T], n);
  if (which == 1) y[T] = __shfl_xor_sync(0xffffffffu, (double)x[T], n);
  if (which == 2) {
    const unsigned* pairs = (const unsigned*)x + 6 * T;
    auto c = load_vector<4>(y + 4 * T);
    mma_bfloat16(c.e[0], c.e[1], c.e[2], c.e[3], pairs[0], pairs[1], pairs[2], pairs[3], pairs[4],
                 pairs[5]);
    store_vector<4>(y + 4 * T, c);
  }
}

extern "C" __global__ void __launch_bounds__(256) moving(
    float* y, const float* x, int n, int which) {
  int thread = 64 * B + T;
  float sum = 0;
  if (which == 0) y[thread] = x[T * n];
  if (which == 1) y[thread] = x[T % 2 * n];
  if (which == 2) store_vector<4>(y + 4 * thread, load_vector<4>(x + 4 * thread));
  if (which == 3) atomicAdd(y + T * n, 1.f);
  if (which == 4) atomic_add4(y + 4 * T, 1, 2, 3, 4);
  if (which == 5) {  // the lanes take turns
    for (int trip = 0; trip < n; trip++)
      if (T % n == trip) sum += x[0];
    y[thread] = sum;
  }
  if (which == 6) {  // they leave the inner loop apart, and go on together
    for (int outer = 0; outer < 2; outer++) {
      for (int inner = 0;; inner++) {
        if (inner == T % n) break;
        sum += x[8 * outer];
      }
      sum += x[16];
    }
    y[thread] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(256) banking(
    float* y, const float* x, int n, int which) {
  __shared__ __align__(16) float kept[2048];
  for (int first = 0; first < 2048; first += 32) kept[first + T] = 1;
  __syncthreads();
  if (which == 1) y[T] = kept[T * n];
  if (which == 2) y[T] = load_vector<2>(kept + 2 * T * n).e[0];
  if (which == 4) y[T] = load_vector<4>(kept + 4 * T * n).e[0];
}
