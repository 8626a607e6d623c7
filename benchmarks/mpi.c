/* Times MPI calls, and prints each case with its microseconds for one operation.
 * usage: mpi MILLISECONDS CASE...   A case is KIND:BYTES, with a kind from KINDS below.
 *
 * Each rank pins itself to a core. The bytes are checked before and after the timed batches. */
#define _GNU_SOURCE
#include <mpi.h>
#include <stdint.h>
#include <string.h>

#include "common.h"

enum { BATCHES = 9, WINDOW = 64, DATA_TAG = 1, ACK_TAG = 2 };
#define WORLD MPI_COMM_WORLD

static int rank, ranks, size;
/* Each has `size` bytes for every rank. */
static unsigned char *source, *sink;

/* Ranks 0 and 1 bounce a message with blocking calls. */
static void latency(void) {
    if (rank == 0) MPI_Send(source, size, MPI_BYTE, 1, DATA_TAG, WORLD);
    if (rank <= 1) MPI_Recv(sink, size, MPI_BYTE, 1 - rank, DATA_TAG, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(source, size, MPI_BYTE, 0, DATA_TAG, WORLD);
}

/* Rank 0 sends a window of messages to rank 1, which acknowledges the window. */
static void rate(void) {
    MPI_Request requests[WINDOW];
    if (rank == 0) {
        for (int i = 0; i < WINDOW; i++)
            MPI_Isend(source, size, MPI_BYTE, 1, DATA_TAG, WORLD, &requests[i]);
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        MPI_Recv(NULL, 0, MPI_BYTE, 1, ACK_TAG, WORLD, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        for (int i = 0; i < WINDOW; i++)
            MPI_Irecv(sink, size, MPI_BYTE, 0, DATA_TAG, WORLD, &requests[i]);
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        MPI_Send(NULL, 0, MPI_BYTE, 0, ACK_TAG, WORLD);
    }
}

static void barrier(void) {
    MPI_Barrier(WORLD);
}

static void allreduce(void) {
    MPI_Allreduce(source, sink, size / 8, MPI_UINT64_T, MPI_SUM, WORLD);
}

static void alltoall(void) {
    MPI_Alltoall(source, size, MPI_BYTE, sink, size, MPI_BYTE, WORLD);
}

/* The seed of the part of one rank's source that is meant for another. */
static unsigned seed(int from, int to) {
    return from * (ranks + 1) + to;
}

static void check_latency(void) {
    REQUIRE(rank > 1 || holds_pattern(sink, size, seed(1 - rank, 0)));
}

static void check_rate(void) {
    REQUIRE(rank != 1 || holds_pattern(sink, size, seed(0, 0)));
}

static void check_allreduce(void) {
    REQUIRE(size % 8 == 0);
    uint64_t *sums = allocate(size), *terms = allocate(size);
    for (int from = 0; from < ranks; from++) {
        fill_pattern((unsigned char *)terms, size, seed(from, 0));
        for (int i = 0; i < size / 8; i++) sums[i] += terms[i];
    }
    REQUIRE(memcmp(sink, sums, size) == 0);
    free(sums);
    free(terms);
}

static void check_alltoall(void) {
    for (int from = 0; from < ranks; from++)
        REQUIRE(holds_pattern(sink + (size_t)from * size, size, seed(from, rank)));
}

static const struct kind {
    const char *name;
    void (*repeat)(void), (*check)(void);
    /* In one repeat. */
    int operations;
} KINDS[] = {
    {"latency", latency, check_latency, 2},
    {"rate", rate, check_rate, WINDOW},
    {"barrier", barrier, NULL, 1},
    {"allreduce", allreduce, check_allreduce, 1},
    {"alltoall", alltoall, check_alltoall, 1},
};

/* The seconds that the slowest rank takes, so that all ranks decide alike. */
static double time_batch(const struct kind *kind, long repeats) {
    MPI_Barrier(WORLD);
    double start = seconds_now();
    for (long i = 0; i < repeats; i++) kind->repeat();
    double elapsed = seconds_now() - start;
    MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return elapsed;
}

static void check_and_clear(const struct kind *kind) {
    if (kind->check) kind->check();
    memset(sink, 0, (size_t)ranks * size);
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* The seconds of one operation, as the median of the batches. */
static double measure(const struct kind *kind, double seconds) {
    source = allocate((size_t)ranks * size);
    sink = allocate((size_t)ranks * size);
    for (int to = 0; to < ranks; to++) fill_pattern(source + (size_t)to * size, size, seed(rank, to));
    time_batch(kind, 1);
    check_and_clear(kind);

    /* Finding the batch size warms up. One slow batch alone does not end the search. */
    double batch_seconds = seconds / BATCHES;
    long repeats = 1;
    while (time_batch(kind, repeats) < batch_seconds / 4 || time_batch(kind, repeats) < batch_seconds / 4)
        repeats *= 2;
    repeats = 1 + repeats * batch_seconds / time_batch(kind, repeats);

    double times[BATCHES];
    for (int i = 0; i < BATCHES; i++) times[i] = time_batch(kind, repeats);
    check_and_clear(kind);
    free(source);
    free(sink);
    qsort(times, BATCHES, sizeof *times, compare_doubles);
    return times[BATCHES / 2] / repeats / kind->operations;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    REQUIRE(ranks >= 2 && argc >= 3);
    pin_to_core(rank);

    for (int arg = 2; arg < argc; arg++) {
        char name[16];
        size = 0;
        REQUIRE(sscanf(argv[arg], "%15[a-z]:%d", name, &size) >= 1 && size >= 0);
        const struct kind *known_kind = NULL;
        for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; i++)
            if (strcmp(name, KINDS[i].name) == 0) known_kind = &KINDS[i];
        REQUIRE(known_kind);
        double seconds = measure(known_kind, atof(argv[1]) / 1e3);
        if (rank == 0) printf("%s %.5f\n", argv[arg], seconds * 1e6);
    }
    MPI_Finalize();
}
