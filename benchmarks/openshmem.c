/* Times an OpenSHMEM put with quiet, and a fetch-and-add, from one process to another that waits in
 * a barrier. It checks what has arrived, and prints each case with its microseconds.
 * usage: openshmem REPEATS */
#define _GNU_SOURCE
#include <shmem.h>

#include "common.h"

static long last_put, counter;

static void put(long number) {
    shmem_long_p(&last_put, number, 1);
    shmem_quiet();
}

static void fetch_add(long number) {
    REQUIRE(shmem_long_atomic_fetch_add(&counter, 1, 1) == number - 1);
}

/* Runs the operation with the numbers from 1 to `total`, and times all but the first tenth. */
static void measure(const char *name, void (*operation)(long), long total) {
    shmem_barrier_all();
    if (shmem_my_pe() == 0) {
        long warm_up = total / 10;
        for (long number = 1; number <= warm_up; number++) operation(number);
        double start = seconds_now();
        for (long number = warm_up + 1; number <= total; number++) operation(number);
        printf("%s:8 %.4f\n", name, (seconds_now() - start) / (total - warm_up) * 1e6);
    }
    shmem_barrier_all();
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2 && atol(argv[1]) > 0);
    long total = atol(argv[1]);
    shmem_init();
    REQUIRE(shmem_n_pes() == 2);
    pin_to_core(shmem_my_pe());
    measure("put-quiet", put, total);
    measure("fetch-add", fetch_add, total);
    REQUIRE(shmem_my_pe() == 0 || (last_put == total && counter == total));
    shmem_finalize();
}
