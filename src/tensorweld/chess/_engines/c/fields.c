/* The fields of tensorweld's Board: the pieces in 32 slots, in the order of their squares, and the
 * same as the eight words of a bulletformat record. */
typedef struct {
    int32_t piece_count[1], king[1], their_king[1];
    int32_t present[32], square[32], kind[32], theirs[32], records[8];
} Board;

static Board board_of(const View *view) {
    Board board;
    uint32_t words[8] = {0};
    int slot = 0;
    memset(&board, 0, sizeof board);
    for (int square = 0; square < 64; square++) {
        if (view->kind[square] == EMPTY) continue;
        board.present[slot] = 1;
        board.square[slot] = square;
        board.kind[slot] = view->kind[square];
        board.theirs[slot] = view->theirs[square];
        words[square / 32] |= 1u << square % 32;
        words[2 + slot / 8] |= (uint32_t)(8 * board.theirs[slot] + board.kind[slot]) << slot % 8 * 4;
        slot++;
    }
    board.piece_count[0] = slot;
    board.king[0] = view->king;
    board.their_king[0] = opponents(view).king;
    words[6] = 1u << 16 | (uint32_t)board.king[0] << 24;
    words[7] = (uint32_t)board.their_king[0];
    memcpy(board.records, words, sizeof words);
    return board;
}

static inline uint64_t shift_left(uint64_t x, uint64_t count) { return count < 64 ? x << count : 0; }
static inline uint64_t shift_right(uint64_t x, uint64_t count) { return count < 64 ? x >> count : 0; }
static inline int64_t shift_signed(int64_t x, uint64_t count) { return x >> MIN(count, 63); }

static inline int count_bits(uint64_t x) {
    int count = 0;
    for (; x; x &= x - 1) count++;
    return count;
}

static inline int64_t checked(int64_t index, int64_t low, int64_t size) {
    if (index >= low && index < size) return index;
    fprintf(stderr, "an input or a count is %lld, which is out of range\n", (long long)index);
    exit(1);
}
