/* Whether a piece attacks `to` on an empty board. */
static int reaches(int theirs, int kind, int from, int to) {
    int files = abs(to % 8 - from % 8), ranks = abs(to / 8 - from / 8);
    if (kind == PAWN)
        return from >= 8 && from < 56 && files == 1 && to / 8 - from / 8 == (theirs ? -1 : 1);
    if (kind == KNIGHT) return files * ranks == 2;
    return from != to && ((kind != ROOK && files == ranks) || (kind != BISHOP && files * ranks == 0));
}

static int is_blocked(const View *view, int from, int to) {
    int steps = MAX(abs(to % 8 - from % 8), abs(to / 8 - from / 8));
    for (int n = 1; n < steps && view->kind[from] != KNIGHT; n++)
        if (view->kind[from + (to - from) / steps * n] != EMPTY) return 1;
    return 0;
}

/* An input for each attack on a friend or an enemy, on the mirrored board. They are numbered by the
 * attacker's side and kind, the victim's side and kind, and the move. Kings take no part. */
static void threats(const View *given, int first, Active *active) {
    /* By attacker: each victim's number, or -1 if it does not count; and how many do. */
    static const int victims[5][5] = {
        {-1, 0, -1, 1, -1}, {0, 1, 2, 3, 4}, {0, 1, 2, 3, -1}, {0, 1, 2, 3, -1}, {0, 1, 2, 3, 4},
    };
    static const int victim_count[5] = {2, 5, 4, 4, 5};
    static int start[2][5], move_count[2][5], move[2][5][64][64], total;
    for (int piece = total ? 10 : 0; piece < 10; piece++) { /* on the first call */
        int side = piece / 5, kind = piece % 5;
        for (int from = 0; from < 64; from++)
            for (int to = 0; to < 64; to++)
                move[side][kind][from][to] =
                    reaches(side, kind, from, to) ? move_count[side][kind]++ : -1;
        start[side][kind] = total;
        total += 2 * victim_count[kind] * move_count[side][kind];
    }
    View view = mirrored(given);
    for (int from = 0; from < 64; from++)
        for (int to = 0; to < 64; to++) {
            int side = view.theirs[from], kind = view.kind[from], victim = view.kind[to];
            if (kind == EMPTY || kind == KING || victim == EMPTY || victim == KING) continue;
            if (move[side][kind][from][to] < 0 || victims[kind][victim] < 0) continue;
            /* Two pieces of one kind attack each other, and the one on the higher square counts. */
            if ((kind == victim && from < to) || is_blocked(&view, from, to)) continue;
            int block = victim_count[kind] * view.theirs[to] + victims[kind][victim];
            activate(active, first + start[side][kind] + block * move_count[side][kind] +
                                 move[side][kind][from][to]);
        }
}
