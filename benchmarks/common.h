/* What the C benchmarks share. Define _GNU_SOURCE before any header. */
#pragma once

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* Ends the program unless the condition holds. */
#define REQUIRE(condition)                                                             \
    do {                                                                               \
        if (!(condition)) {                                                            \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);    \
            exit(1);                                                                   \
        }                                                                              \
    } while (0)

static inline double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Pins this thread to the nth core that it may use, counting round if there are fewer. */
static inline void pin_to_core(int nth) {
    cpu_set_t allowed, only;
    REQUIRE(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    nth %= CPU_COUNT(&allowed);
    CPU_ZERO(&only);
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && nth-- == 0) CPU_SET(core, &only);
    REQUIRE(sched_setaffinity(0, sizeof only, &only) == 0);
}

/* The pattern differs with the seed and the position, so that misplaced bytes show. */
static inline unsigned char pattern_byte(unsigned seed, size_t index) {
    return 1 + (seed * 31 + index + index / 251) % 255;
}

static inline void fill_pattern(unsigned char *bytes, size_t len, unsigned seed) {
    for (size_t i = 0; i < len; i++) bytes[i] = pattern_byte(seed, i);
}

static inline int holds_pattern(const unsigned char *bytes, size_t len, unsigned seed) {
    for (size_t i = 0; i < len; i++)
        if (bytes[i] != pattern_byte(seed, i)) return 0;
    return 1;
}

/* Zeroed memory, which no pattern matches. */
static inline void *allocate(size_t len) {
    void *bytes = calloc(1, len ? len : 1);
    REQUIRE(bytes);
    return bytes;
}
