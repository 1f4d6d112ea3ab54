/* A UCI engine for (768 in 4 mirrored king buckets -> 16)x2 -> 1 in 8 buckets, with a fault that
 * its second argument names. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { H = 16 };
static struct {
    int16_t table[4 * 768][H], bias[H], weights[8 * 2 * H], offsets[8];
} net;
static const char *fault = "";

static int has(const char *name) { return !strcmp(fault, name); }

static int evaluate(const char *fen) {
    const char *letters = "PNBRQKpnbrqk";
    int pieces[64], squares[64], count = 0, square = 56, kings[2] = {0, 0}, sum = 0;
    for (; *fen != ' '; fen++) {
        if (*fen == '/') square -= 16;
        else if (*fen <= '8') square += *fen - '0';
        else {
            pieces[count] = (int)(strchr(letters, *fen) - letters);
            if (pieces[count] % 6 == 5) kings[pieces[count] / 6] = square;
            squares[count++] = square++;
        }
    }
    int black = fen[1] == 'b', bucket = (count - (has("bucket") ? 1 : 2)) / 4;
    for (int half = 0; half < 2; half++) {
        int side = has("white-first") ? half : black ^ half ^ has("swapped");
        int king = kings[side] ^ 56 * side, mirror = king & 4 && !has("mirror") ? 7 : 0;
        int block = has("kings") ? 0 : king / 16;
        for (int j = 0; j < H; j++) {
            int value = net.bias[j], input = H * half + j;
            for (int n = 0; n < count; n++) {
                int plane = 6 * (pieces[n] / 6 != side) + pieces[n] % 6;
                value += net.table[768 * block + 64 * plane + (squares[n] ^ 56 * side ^ mirror)][j];
            }
            value = value < 0 ? 0 : value > 255 ? 255 : value;
            sum += value * value * net.weights[has("transposed") ? 8 * input + bucket : 2 * H * bucket + input];
        }
    }
    int score = (sum / 255 + net.offsets[bucket]) * (has("scale") ? 340 : 400) / (255 * 64);
    return has("white") && black ? -score : score;
}

int main(int count, char **arguments) {
    char line[4096], fen[4096] = "";
    if (count > 1) fault = arguments[1];
    setvbuf(stdout, NULL, _IONBF, 0);
    while (fgets(line, sizeof line, stdin) && strncmp(line, "quit", 4)) {
        line[strcspn(line, "\n")] = 0;
        if (!strcmp(line, "uci")) puts("id name Toy 1\noption name EvalFile type string\nuciok");
        else if (!strcmp(line, "isready")) { if (!has("hangs") || !*fen) puts("readyok"); }
        else if (!strncmp(line, "position fen ", 13)) strcpy(fen, line + 13);
        else if (!strncmp(line, "setoption name EvalFile value ", 30)) {
            FILE *file = fopen(line + 30, "rb");
            if (!file || !fread(&net, sizeof net, 1, file)) return puts("no such network"), 3;
            fclose(file);
        } else if (strcmp(line, "eval")) return puts("an unknown command"), 4;
        else if (has("dies")) abort();
        else if (has("wordy")) printf("material 7\nstatic: %.2f pawns\n", evaluate(fen) / 100.0);
        else if (has("fish"))
            printf("NNUE evaluation %+.2f (white side)\nFinal 1\n", evaluate(fen) / (strstr(fen, " b ") ? -361.0 : 361.0));
        else printf("info string 3 nodes\neval: %d\n", evaluate(fen));
    }
    return 0;
}
