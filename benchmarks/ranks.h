/* Runs a function as several processes, which find each other through shared memory. */
#pragma once

#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "endpoint.h"

enum { MAX_RANKS = 1024, DEADLINE_SECONDS = 300 };

static struct job {
    int ranks;
    /* How many times any rank has reached a barrier. */
    atomic_long arrivals;
    char names[MAX_RANKS][NAME_LEN];
} *job;

/* Zeroed memory that the ranks share, if it is mapped before they start. */
static inline void *map_shared(size_t len) {
    void *start = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(start != MAP_FAILED);
    return start;
}

/* Waits for every rank. It makes progress meanwhile, but takes no completion. */
static inline void barrier(struct endpoint *self) {
    long everyone = (job->arrivals++ / job->ranks + 1) * job->ranks;
    while (job->arrivals < everyone) {
        completions(fi_cq_read(self->cq, NULL, 0));
        usleep(1000);
    }
}

/* Inserts every rank's endpoint, and returns their addresses by rank. */
static inline fi_addr_t *exchange_addresses(struct endpoint *self, int rank) {
    fi_addr_t *peers = allocate(job->ranks * sizeof *peers);
    memcpy(job->names[rank], self->name, NAME_LEN);
    barrier(self);
    for (int other = 0; other < job->ranks; other++)
        peers[other] = insert_peer(self, job->names[other]);
    barrier(self);
    return peers;
}

/* Returns once every rank has succeeded. If one fails, this process ends and takes the rest along. */
static inline void run_ranks(int ranks, void (*body)(int rank)) {
    REQUIRE(ranks >= 2 && ranks <= MAX_RANKS);
    job = map_shared(sizeof *job);
    job->ranks = ranks;
    for (int rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            alarm(DEADLINE_SECONDS);
            body(rank);
            exit(0);
        }
    }
    for (int rank_status; wait(&rank_status) > 0;) REQUIRE(rank_status == 0);
}
