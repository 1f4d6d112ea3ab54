#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING, EMPTY = -1 };

/* The board as one player sees it: that player moves up, and `theirs` is 1 for the other's pieces.
 * Square 0 is a1 and 63 is h8. */
typedef struct {
    int kind[64], theirs[64], king;
} View;

/* A view with each piece on `square ^ flip`: 56 turns it upside down, and 7 mirrors it. */
static inline View flipped(const View *view, int flip, int swap_sides) {
    View result;
    for (int square = 0; square < 64; square++) {
        result.kind[square ^ flip] = view->kind[square];
        result.theirs[square ^ flip] = view->theirs[square] ^ swap_sides;
        if (view->kind[square] == KING && view->theirs[square] == swap_sides)
            result.king = square ^ flip;
    }
    return result;
}

static inline View opponents(const View *view) { return flipped(view, 56, 1); }

/* With the viewer's king on files a to d. */
static inline View mirrored(const View *view) { return flipped(view, view->king & 4 ? 7 : 0, 0); }

/* The view of the side to move. It returns 0 if `fen` is no position. */
static inline int read_fen(const char *fen, View *view) {
    static const char letters[] = "PNBRQKpnbrqk";
    int rank = 7, file = 0, pieces = 0, kings[2] = {0, 0};
    View white = {{0}, {0}, 0};
    for (int square = 0; square < 64; square++) white.kind[square] = EMPTY;
    for (fen += strspn(fen, " \t"); *fen && *fen != ' ' && *fen != '\t'; fen++) {
        const char *letter = strchr(letters, *fen);
        if (*fen == '/' && file == 8 && rank > 0) {
            rank--;
            file = 0;
        } else if (*fen >= '1' && *fen <= '8' && file < 8) {
            file += *fen - '0';
        } else if (letter && file < 8) {
            int piece = (int)(letter - letters), square = 8 * rank + file++;
            if (piece % 6 == PAWN && rank % 7 == 0) return 0;
            white.kind[square] = piece % 6;
            white.theirs[square] = piece / 6;
            kings[piece / 6] += piece % 6 == KING;
            pieces++;
        } else {
            return 0;
        }
    }
    fen += strspn(fen, " \t");
    if (rank || file != 8 || pieces > 32 || kings[0] != 1 || kings[1] != 1) return 0;
    if (!*fen || !strchr("wWbB", *fen) || !strchr(" \t\r\n", fen[1])) return 0;
    *view = strchr("bB", *fen) ? opponents(&white) : flipped(&white, 0, 0);
    return 1;
}

/* The inputs that are active. No built-in set has more, and no list of yours is cut. */
typedef struct {
    int count, index[MOST_ACTIVE];
} Active;

static inline void activate(Active *active, int index) { active->index[active->count++] = index; }
