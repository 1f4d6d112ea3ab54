#ifndef NO_MAIN
static int print_evaluation(const char *fen) {
    View view;
    if (!read_fen(fen, &view)) {
        fprintf(stderr, "not a position: %s\n", fen);
        return 0;
    }
    const int32_t *outputs = evaluate(&view);
    for (int n = 0; n < OUTPUTS; n++) printf("%ld%c", (long)outputs[n], n + 1 < OUTPUTS ? ' ' : '\n');
    return 1;
}

int main(int count, char **arguments) {
    char line[1024];
    if (count < 2) {
        fprintf(stderr, "usage: %s NET [\"FEN\"...]; without FENs it reads lines\n", arguments[0]);
        return 2;
    }
    if (!load_network(arguments[1])) {
        fprintf(stderr, "cannot read %s: it is missing or cut, or is another network\n", arguments[1]);
        return 1;
    }
    for (int n = 2; n < count; n++)
        if (!print_evaluation(arguments[n])) return 1;
    while (count == 2 && fgets(line, sizeof line, stdin))
        if (line[strspn(line, " \t\r\n")] && !print_evaluation(line)) return 1;
    return 0;
}
#endif
