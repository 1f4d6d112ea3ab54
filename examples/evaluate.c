/* What an engine does with quantised.bin, for (768 -> HIDDEN)x2 -> 1 with screlu.
 *
 *     cc -O2 -DHIDDEN=128 -o evaluate examples/evaluate.c
 *     ./evaluate quantised.bin "4k3/8/8/8/8/8/4P3/4K2R b K - 3 40"
 *
 * It prints the same centipawns as `tensorweld eval`. Add -DBUCKETS=8 for output buckets chosen
 * by material. The file is little-endian, as this program takes the machine to be.
 */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifndef HIDDEN
#define HIDDEN 128
#endif
#ifndef BUCKETS
#define BUCKETS 1
#endif
enum { QA = 255, QB = 64, SCALE = 400 };

/* The file is exactly this, then padding to a multiple of 64 bytes. */
static struct {
    int16_t feature_weights[768][HIDDEN];
    int16_t feature_bias[HIDDEN];
    int16_t output_weights[BUCKETS][2 * HIDDEN];
    int16_t output_bias[BUCKETS];
} net;

/* One accumulator for each colour. An engine keeps these up to date as pieces move. */
typedef struct {
    int16_t accumulator[2][HIDDEN];
    int pieces, side_to_move;
} Position;

static int load(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return 0;
    char padding[64];
    int whole = fread(&net, sizeof net, 1, file) == 1 && fread(padding, 1, 64, file) < 64;
    fclose(file);
    return whole;
}

/* Colour 0 is White, type 0 a pawn and square 0 a1. Each side sees the board from its own end. */
static void add_piece(Position *position, int colour, int type, int square) {
    for (int side = 0; side < 2; side++) {
        int feature = 384 * (colour != side) + 64 * type + (square ^ (56 * side));
        for (int j = 0; j < HIDDEN; j++)
            position->accumulator[side][j] += net.feature_weights[feature][j];
    }
    position->pieces++;
}

static int set_up(Position *position, const char *fen) {
    static const char letters[] = "PNBRQKpnbrqk";
    int rank = 7, file = 0;
    position->pieces = 0;
    for (int side = 0; side < 2; side++)
        memcpy(position->accumulator[side], net.feature_bias, sizeof net.feature_bias);
    for (; *fen && *fen != ' '; fen++) {
        const char *letter = strchr(letters, *fen);
        if (*fen == '/' && file == 8 && rank > 0) {
            rank--;
            file = 0;
        } else if (*fen >= '1' && *fen <= '8') {
            file += *fen - '0';
        } else if (letter && file < 8) {
            int piece = (int)(letter - letters);
            add_piece(position, piece / 6, piece % 6, 8 * rank + file++);
        } else {
            return 0;
        }
    }
    if (*fen != ' ' || (fen[1] != 'w' && fen[1] != 'b')) return 0;
    position->side_to_move = fen[1] == 'b';
    return rank == 0 && file == 8 && position->pieces >= 2 && position->pieces <= 32;
}

static int32_t screlu(int16_t value) {
    int32_t clipped = value < 0 ? 0 : value > QA ? QA : value;
    return clipped * clipped;
}

static int32_t evaluate(const Position *position) {
    int bucket = (position->pieces - 2) / ((32 + BUCKETS - 1) / BUCKETS);
    const int16_t *ours = position->accumulator[position->side_to_move];
    const int16_t *theirs = position->accumulator[!position->side_to_move];
    const int16_t *weights = net.output_weights[bucket];
    uint32_t sum = 0; /* unsigned, so that it wraps as SIMD lanes do */
    for (int j = 0; j < HIDDEN; j++) {
        sum += (uint32_t)(screlu(ours[j]) * weights[j]);
        sum += (uint32_t)(screlu(theirs[j]) * weights[HIDDEN + j]);
    }
    /* Squaring doubled the factor QA; one comes out here and the other with QB at the end. */
    int32_t output = (int32_t)sum / QA + net.output_bias[bucket];
    return (int32_t)((uint32_t)output * SCALE) / (QA * QB);
}

int main(int count, char **arguments) {
    if (count < 3) {
        fprintf(stderr, "usage: %s NET \"FEN\"...\n", arguments[0]);
        return 2;
    }
    if (!load(arguments[1])) {
        fprintf(stderr, "cannot read %s as (768 -> %d)x2 -> %d\n", arguments[1], HIDDEN, BUCKETS);
        return 1;
    }
    for (int i = 2; i < count; i++) {
        Position position;
        if (!set_up(&position, arguments[i])) {
            fprintf(stderr, "not a FEN: %s\n", arguments[i]);
            return 1;
        }
        printf("%d\n", (int)evaluate(&position));
    }
    return 0;
}
