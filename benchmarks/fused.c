/* A hand-fused training step of the reference networks: a yardstick for generated code.
 *
 * The first layer's table is repacked into slabs of columns, so that one slab stays in
 * cache. For each tile of rows: gather slab by slab, run the dense head forwards and backwards
 * row by row, scatter slab by slab. A slab has one owner, so its gradient needs no merge.
 * Compile with NET (0 small, 1 wide, 2 deep), TILE and SLAB_COLUMNS defined; nnue_networks.py does so.
 */
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif
enum { SLAB = SLAB_COLUMNS, VECTORS = SLAB / LANES, NNZ = 32, MAX_THREADS = 64 };
enum { H = NET ? 1024 : 128, F = NET == 2 ? 7680 : 768, SLABS = H / SLAB };
enum { L1 = NET == 2 ? 8 * H * 16 : NET ? 16 * H : 2 * H, B1 = NET == 2 ? 128 : NET ? 8 : 1 };
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
#define FOR(i, n) for (long i = 0; i < (n); i++)

/* Dense weights are bucket-major: l1w[bucket][output][input] and so on. */
typedef struct { float l0b[H], l1w[L1], l1b[B1], l2w[8][32][16], l2b[8][32], l3w[8][32], l3b[8]; } Head;
enum { HEAD = sizeof(Head) / sizeof(float), TABLE = F * H, FACTORS = NET == 2 ? 768 * H : 0 };
enum { WEIGHTS = TABLE + FACTORS + HEAD };

static float *packed, *table_grad, *hidden, *first, *second;
static Head *head_grads;

static inline float clip(float x, float low, float high) { return x < low ? low : x > high ? high : x; }
static inline float squared(float x) { x = clip(x, 0, 1); return x * x; }
static inline float squared_slope(float x) { return x > 0 && x < 1 ? 2 * x : 0; }

static inline void adam(float *restrict w, long at, long n, const float *restrict g) {
    float *restrict m = first + at, *restrict v = second + at;
    w += at;
    FOR(i, n) {
        m[i] = 0.9f * m[i] + 0.1f * g[i];
        v[i] = 0.999f * v[i] + 0.001f * g[i] * g[i];
        w[i] = clip(w[i] * (1 - 1e-5f) - 1e-3f * m[i] / (sqrtf(v[i]) + 1e-8f), -1.98f, 1.98f);
    }
}

/* Adds to `loss` and returns the gradient of the mean squared error with respect to `out`. */
static inline float error(float out, float target, int batch, float *loss) {
    float p = 1 / (1 + expf(-out));
    *loss += (p - target) * (p - target);
    return 2 * (p - target) * p * (1 - p) / batch;
}

/* Reads both sides' accumulators from `a` and leaves their gradients there. */
static inline void head(const Head *restrict w, Head *restrict g, float *restrict a, int k,
                        float target, int batch, float *loss) {
    if (NET < 2) {
        const float *restrict u = w->l1w + k * 2 * H;
        float *restrict du = g->l1w + k * 2 * H, out = w->l1b[k];
        FOR(i, 2 * H) out += squared(a[i]) * u[i];
        float d = error(out, target, batch, loss);
        g->l1b[k] += d;
        FOR(i, 2 * H) { du[i] += d * squared(a[i]); a[i] = d * u[i] * squared_slope(a[i]); }
    } else {
        const float *restrict u = w->l1w + k * 16 * H;
        float *restrict du = g->l1w + k * 16 * H;
        float h[H], dh[H], z1[16], d1[16] = {0}, z2[32], out = w->l3b[k];
        FOR(s, 2) FOR(i, H / 2) h[s * H / 2 + i] = clip(a[s * H + i], 0, 1) * clip(a[s * H + H / 2 + i], 0, 1);
        FOR(half, 2) {
            vec sums[8] = {0};
            FOR(i, H / LANES) FOR(j, 8) sums[j] += ((vec *)h)[i] * ((vec *)(u + (8 * half + j) * H))[i];
            FOR(j, 8) { float z = w->l1b[16 * k + 8 * half + j]; FOR(i, LANES) z += sums[j][i]; z1[8 * half + j] = z; }
        }
        FOR(j, 32) { float z = w->l2b[k][j]; FOR(i, 16) z += squared(z1[i]) * w->l2w[k][j][i]; z2[j] = z; }
        FOR(j, 32) out += squared(z2[j]) * w->l3w[k][j];
        float d = error(out, target, batch, loss);
        g->l3b[k] += d;
        FOR(j, 32) {
            float d2 = d * w->l3w[k][j] * squared_slope(z2[j]);
            g->l3w[k][j] += d * squared(z2[j]);
            g->l2b[k][j] += d2;
            FOR(i, 16) { g->l2w[k][j][i] += d2 * squared(z1[i]); d1[i] += d2 * w->l2w[k][j][i]; }
        }
        memset(dh, 0, sizeof dh);
        FOR(j, 16) {
            float dz = d1[j] * squared_slope(z1[j]);
            g->l1b[16 * k + j] += dz;
            FOR(i, H) { du[j * H + i] += dz * h[i]; dh[i] += dz * u[j * H + i]; }
        }
        FOR(s, 2) FOR(i, H / 2) {
            float x = a[s * H + i], y = a[s * H + H / 2 + i], e = dh[s * H / 2 + i];
            a[s * H + i] = x > 0 && x < 1 ? e * clip(y, 0, 1) : 0;
            a[s * H + H / 2 + i] = y > 0 && y < 1 ? e * clip(x, 0, 1) : 0;
        }
    }
    FOR(i, H) g->l0b[i] += a[i] + a[H + i];
}

static void *zeroed(long bytes) { return memset(aligned_alloc(4096, (bytes + 4095) / 4096 * 4096), 0, bytes); }

/* `weights` holds the table, the factoriser and a Head; `features` is [batch][2][NNZ]. */
float step(float *weights, const int *features, const int *bucket, const float *target, int batch) {
    enum { ROW = 2 * H + 16 }; /* padded, so that rows do not share cache sets */
    if (!packed) {
        packed = zeroed(4L * TABLE), table_grad = zeroed(4L * TABLE), hidden = zeroed(4L * TILE * ROW);
        first = zeroed(4L * WEIGHTS), second = zeroed(4L * WEIGHTS), head_grads = zeroed(MAX_THREADS * sizeof(Head));
    }
    const Head *w = (Head *)(weights + TABLE + FACTORS);
    float loss = 0;
#pragma omp parallel reduction(+ : loss)
    {
        Head *g = memset(head_grads + omp_get_thread_num(), 0, sizeof(Head));
#pragma omp for
        FOR(f, F) FOR(s, SLABS) FOR(i, SLAB) {
            long at = s * SLAB + i;
            packed[(s * F + f) * SLAB + i] = weights[f * H + at] + (NET == 2 ? weights[TABLE + f % 768 * H + at] : 0);
        }
        for (int start = 0; start < batch; start += TILE) {
            int rows = batch - start < TILE ? batch - start : TILE;
#pragma omp for
            FOR(s, SLABS) FOR(r, 2 * rows) {
                const int *active = features + (2L * start + r) * NNZ;
                vec sum[VECTORS];
                FOR(i, VECTORS) sum[i] = ((vec *)(w->l0b + s * SLAB))[i];
                for (int n = 0; n < NNZ && active[n] >= 0; n++)
                    FOR(i, VECTORS) sum[i] += ((vec *)(packed + (s * F + active[n]) * SLAB))[i];
                FOR(i, VECTORS) ((vec *)(hidden + r / 2 * ROW + r % 2 * H + s * SLAB))[i] = sum[i];
            }
#pragma omp for
            FOR(r, rows) head(w, g, hidden + r * ROW, NET ? bucket[start + r] : 0, target[start + r], batch, &loss);
#pragma omp for
            FOR(s, SLABS) FOR(r, 2 * rows) {
                const int *active = features + (2L * start + r) * NNZ;
                vec d[VECTORS];
                FOR(i, VECTORS) d[i] = ((vec *)(hidden + r / 2 * ROW + r % 2 * H + s * SLAB))[i];
                for (int n = 0; n < NNZ && active[n] >= 0; n++)
                    FOR(i, VECTORS) ((vec *)(table_grad + (s * F + active[n]) * SLAB))[i] += d[i];
            }
        }
#pragma omp for nowait
        FOR(f, 768) {
            float row[H], shared[H] = {0};
            FOR(b, F / 768) {
                FOR(s, SLABS) {
                    float *grad = table_grad + (s * F + b * 768 + f) * SLAB;
                    FOR(i, SLAB) { shared[s * SLAB + i] += row[s * SLAB + i] = grad[i]; grad[i] = 0; }
                }
                adam(weights, (b * 768 + f) * H, H, row);
            }
            if (NET == 2) adam(weights, TABLE + f * H, H, shared);
        }
#pragma omp single
        {
            for (int t = 1; t < omp_get_num_threads(); t++) FOR(i, HEAD) ((float *)head_grads)[i] += ((float *)(head_grads + t))[i];
            adam(weights, TABLE + FACTORS, HEAD, (float *)head_grads);
        }
    }
    return loss / batch;
}
