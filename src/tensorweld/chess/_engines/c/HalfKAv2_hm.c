/* Stockfish's inputs: a block for each square of the own king, which is mirrored onto files e to h.
 * The two sides' planes alternate, and the kings share one. */
static void HalfKAv2_hm(const View *given, int first, Active *active) {
    View view = flipped(given, given->king & 4 ? 0 : 7, 0);
    int bucket = 4 * (7 - view.king / 8) + 7 - view.king % 8;
    for (int square = 0; square < 64; square++) {
        int kind = view.kind[square];
        if (kind == EMPTY) continue;
        int plane = kind == KING ? 10 : 2 * kind + view.theirs[square];
        activate(active, first + 704 * bucket + 64 * plane + square);
    }
}
