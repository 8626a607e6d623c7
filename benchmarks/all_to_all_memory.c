/* The memory that a job still uses some time after one all-to-all. It is the sum of the ranks'
 * proportional set sizes, in which a shared page counts once.
 * usage: all_to_all_memory [RANKS] [BYTES] [IDLE_SECONDS] */
#define _GNU_SOURCE
#include "ranks.h"

enum { TAG = 1 };

static size_t size;
static double idle_seconds;
static struct {
    atomic_long before_kib, after_kib;
} *total;

static long proportional_set_kib(void) {
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    REQUIRE(file);
    long kib = -1;
    for (char line[256]; kib < 0 && fgets(line, sizeof line, file);) sscanf(line, "Pss: %ld", &kib);
    fclose(file);
    REQUIRE(kib >= 0);
    return kib;
}

static void add_memory(struct endpoint *self, atomic_long *sum) {
    barrier(self);
    *sum += proportional_set_kib();
    barrier(self);
}

/* There may be far more ranks than cores, so an empty poll gives the core away. */
static long poll_or_yield(struct endpoint *self) {
    long count = poll_queue(self);
    if (count == 0) sched_yield();
    return count;
}

static void run(int rank) {
    int ranks = job->ranks;
    struct endpoint self = open_endpoint(FI_TAGGED | FI_DIRECTED_RECV, FI_THREAD_SAFE);
    fi_addr_t *peers = exchange_addresses(&self, rank);
    unsigned char *source = allocate(size), *sinks = allocate(ranks * size);
    fill_pattern(source, size, rank);
    /* The buffers become resident now, so that only the provider grows later. */
    explicit_bzero(sinks, ranks * size);
    add_memory(&self, &total->before_kib);

    long pending = 2 * (ranks - 1);
    for (int step = 1; step < ranks; step++) {
        int from = (rank + ranks - step) % ranks;
        while (is_busy(fi_trecv(self.ep, sinks + from * size, size, NULL, peers[from], TAG, 0, NULL)))
            pending -= poll_or_yield(&self);
    }
    for (int step = 1; step < ranks; step++)
        while (is_busy(fi_tsend(self.ep, source, size, NULL, peers[(rank + step) % ranks], TAG, NULL)))
            pending -= poll_or_yield(&self);
    while (pending > 0) pending -= poll_or_yield(&self);
    for (int from = 0; from < ranks; from++)
        REQUIRE(from == rank || holds_pattern(sinks + from * size, size, from));

    barrier(&self);
    for (double end = seconds_now() + idle_seconds; seconds_now() < end; usleep(1000))
        REQUIRE(poll_queue(&self) == 0);
    add_memory(&self, &total->after_kib);
    close_endpoint(&self);
}

int main(int argc, char **argv) {
    int ranks = argc > 1 ? atoi(argv[1]) : 64;
    size = argc > 2 ? strtoul(argv[2], NULL, 10) : 8192;
    idle_seconds = argc > 3 ? atof(argv[3]) : 2;
    total = map_shared(sizeof *total);
    run_ranks(ranks, run);
    printf("%d ranks, %zu B: %ld MiB before, %ld MiB after %g s\n", ranks, size,
           total->before_kib >> 10, total->after_kib >> 10, idle_seconds);
}
