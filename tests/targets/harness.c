/* Runs one compiled program and the thread pool without Python.
 *
 * usage: harness THREADS SIZE... -- FILE...
 * Each file holds one array, inputs first and then outputs, and is changed in place.
 * The test defines the places in the frame and in the pool with -D. */

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int64_t run(int64_t *frame);
int64_t measure(int64_t *frame, int64_t *answers, int64_t room);
int64_t launch(int64_t *pool, void *task, int64_t *frame, int64_t tasks);
void serve(int64_t *pool, int64_t thread);
int64_t heed(int64_t *frame, int64_t thread);
int64_t commit(int64_t *frame);

enum { ROOM = 4096 };
static int64_t frame[4 * ROOM], answers[MEASURES + 2 * ROOM], pool[ROOM], signals[ROOM];

/* The caller's first wait times out, which has it heed signals. */
static int acquire(sem_t *lock, int64_t microseconds, int interruptible) {
    static int waited;
    if (microseconds >= 0 && !waited++) return 0;
    while (sem_wait(lock)) {}
    return 1;
}

/* No thread is Python's main one, so none asks for its signals. */
static int ident(void) { return 1; }

static void *work(void *thread) {
    serve(pool, (intptr_t)thread);
    return NULL;
}

static void start_pool(intptr_t threads) {
    pool[POOL_THREADS] = threads;
    pool[POOL_ACQUIRE] = (intptr_t)acquire;
    pool[POOL_RELEASE] = (intptr_t)sem_post;
    for (intptr_t thread = 0; thread < threads; thread++) {
        sem_t *lock = malloc(sizeof *lock);
        pthread_t worker;
        sem_init(lock, 0, 0);
        pool[POOL_SEATS + POOL_SEAT * thread + 1] = (intptr_t)lock;
        if (thread && pthread_create(&worker, NULL, work, (void *)thread)) abort();
    }
    frame[POOL] = (intptr_t)pool;
    frame[LAUNCH] = (intptr_t)launch;
    signals[SIGNALS_INTERVAL] = 1000;
    signals[SIGNALS_MAIN] = 2;
    signals[SIGNALS_IDENT] = (intptr_t)ident;
    frame[HEED] = (intptr_t)heed;
    frame[COMMIT] = (intptr_t)commit;
    frame[SIGNALS] = (intptr_t)signals;
}

/* Generated code reads one field of a NumPy array: the address of its data. */
static int64_t as_array(void *data) {
    char *object = malloc(DATA_FIELD + sizeof data);
    memcpy(object + DATA_FIELD, &data, sizeof data);
    return (intptr_t)object;
}

static void *mapped(const char *path) {
    int file = open(path, O_RDWR);
    void *data = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (data == MAP_FAILED) {
        perror(path);
        exit(1);
    }
    return data;
}

int main(int count, char **words) {
    int64_t threads = atoll(words[1]), *next = frame + FIRST_SYMBOL, arena_bytes = 0;
    int word = 2;
    for (; strcmp(words[word], "--"); word++) *next++ = atoll(words[word]);

    measure(frame, answers, ROOM);
    for (int64_t slot = 0; slot < answers[SLOT_COUNT]; slot++) {
        int64_t step = (answers[MEASURES + 2 * slot] / 128 + 1) * 128;
        int64_t per_thread = answers[MEASURES + 2 * slot + 1];
        *next++ = arena_bytes;
        *next++ = step * per_thread;
        arena_bytes += step * (per_thread ? threads : 1);
    }
    while (++word < count) *next++ = as_array(mapped(words[word]));
    /* All bits set is a NaN, which shows if scratch is read before it is written. */
    *next = as_array(memset(malloc(arena_bytes + 64), 0xFF, arena_bytes + 64));

    start_pool(threads);
    return (int)run(frame);
}
