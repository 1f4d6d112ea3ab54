/* An input for any two pawns on the same or neighbouring files of the mirrored board. */
static void pawn_pairs(const View *given, int first, Active *active) {
    View view = mirrored(given);
    int pawns[48], count = 0;
    for (int square = 8; square < 56; square++)
        if (view.kind[square] == PAWN) pawns[count++] = 48 * view.theirs[square] + square - 8;
    for (int n = 0; n < count; n++)
        for (int m = 0; m < n; m++) {
            int high = MAX(pawns[n], pawns[m]), low = MIN(pawns[n], pawns[m]);
            if (abs(high % 8 - low % 8) <= 1) activate(active, first + high * (high - 1) / 2 + low);
        }
}
