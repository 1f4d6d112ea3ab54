/* What one core can do at best: read memory, update it, and multiply-add in registers. */
#ifdef __AVX512F__
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
#define EACH(i, n) _Pragma("GCC unroll 12") for (int i = 0; i < (n); i++)

static float total(vector *sums, int count) {
    float result = 0;
    for (int i = 0; i < count; i++) result += sums[i][0];
    return result;
}

float read_all(float *data, long floats, long passes) {
    vector sums[8] = {0};
    for (long pass = 0; pass < passes; pass++)
        for (long at = 0; at < floats; at += 8 * LANES)
            EACH(i, 8) sums[i] += ((vector *)(data + at))[i];
    return total(sums, 8);
}

/* In several streams at once, which memory serves faster than one. */
float update_all(float *data, long floats, long passes) {
    long part = floats / (4 * LANES) * LANES;
    for (long pass = 0; pass < passes; pass++) {
        for (long at = 0; at < part; at += LANES) EACH(i, 4) *(vector *)(data + i * part + at) += 1;
        __asm__ volatile("" ::: "memory");
    }
    return data[0];
}

/* Two operations for each of `floats`, in each pass. */
float multiply_add(float *data, long floats, long passes) {
    vector sums[12], factor = *(vector *)data * 0, term = factor + 1;
    EACH(i, 12) sums[i] = ((vector *)data)[i];
    for (long n = 0; n < floats * passes / (12 * LANES); n++)
        EACH(i, 12) sums[i] = sums[i] * factor + term;
    return total(sums, 12);
}
