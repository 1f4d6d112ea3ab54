/* An input for each side, kind of piece and square, numbered from `first`. */
static void chess768(const View *view, int first, Active *active) {
    for (int square = 0; square < 64; square++)
        if (view->kind[square] != EMPTY)
            activate(active, first + 384 * view->theirs[square] + 64 * view->kind[square] + square);
}
