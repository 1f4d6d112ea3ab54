/* Integers wrap, as the lanes of a vector do. */
static inline int16_t wrap16(int64_t x) { return (int16_t)(uint16_t)x; }
static inline int32_t wrap32(int64_t x) { return (int32_t)(uint32_t)x; }

/* Division that rounds down, like >>. C's own rounds towards zero. */
static inline int64_t divide_down(int64_t x, int64_t y) {
    return y == 0 ? 0 : y == -1 ? (int64_t)(0 - (uint64_t)x) : x / y - (x % y && (x ^ y) < 0);
}

static inline int32_t cut(double x) {
    return x != x ? 0 : x >= INT32_MAX ? INT32_MAX : x <= INT32_MIN ? INT32_MIN : (int32_t)x;
}

#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define MAX(x, y) ((x) > (y) ? (x) : (y))
