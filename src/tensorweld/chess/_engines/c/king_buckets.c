/* A block of piece squares for each bucket. A mirrored table has four entries for each rank. With
 * merged kings, both use the own king's plane, and a block has 704 inputs in place of 768. */
static void king_buckets(const View *given, const int *table, int is_mirrored, int merged_kings,
                         int first, Active *active) {
    View view = is_mirrored ? mirrored(given) : *given;
    int bucket = table[is_mirrored ? view.king / 8 * 4 + view.king % 8 : view.king];
    for (int square = 0; square < 64; square++) {
        int kind = view.kind[square];
        if (kind == EMPTY) continue;
        int plane = merged_kings && kind == KING ? KING : 6 * view.theirs[square] + kind;
        activate(active, first + (merged_kings ? 704 : 768) * bucket + 64 * plane + square);
    }
}
