/* Streams long messages from one process to another, and checks that each arrives once and in order.
 * It prints the rate, and the longest time between two messages. With "ping" it also prints the median
 * round trip of 8 bytes beside the stream. Each process may be given a network namespace to enter.
 * usage: stream BYTES SECONDS quiet|ping [SENDER_NAMESPACE RECEIVER_NAMESPACE] */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>

#include "ranks.h"

enum { SENDER, RECEIVER };
enum { DATA_TAG = 1, PING_TAG };
/* Each message has its number at every STAMP_EVERY bytes. */
enum { WINDOW = 16, STAMP_EVERY = 16384, MAX_PINGS = 100000 };

static const double WARM_UP_SECONDS = 0.5, PING_PAUSE_SECONDS = 0.002;

static size_t size;
static double seconds;
static int pings;
static char **namespaces;

/* How many messages there are in all, once the sender has stopped, and whether all have come.
 * On a busy machine the sender goes on past its time, until there is something to report. */
static struct ending {
    atomic_long total;
    atomic_int has_rate, is_received;
} *ending;

struct slot {
    unsigned char *bytes;
    int is_busy;
};

struct side {
    struct endpoint endpoint;
    fi_addr_t peer;
    struct slot slots[WINDOW], ping;
};

static void poll_slots(struct side *self) {
    struct fi_cq_tagged_entry entries[CQ_BATCH];
    long count = completions(fi_cq_read(self->endpoint.cq, entries, CQ_BATCH));
    for (long i = 0; i < count; i++) ((struct slot *)entries[i].op_context)->is_busy = 0;
}

static void post_receive(struct side *self, struct slot *slot, size_t len, uint64_t tag) {
    slot->is_busy = 1;
    while (is_busy(fi_trecv(self->endpoint.ep, slot->bytes, len, NULL, FI_ADDR_UNSPEC, tag, 0, slot)))
        poll_slots(self);
}

static void send_ping(struct side *self) {
    post_receive(self, &self->ping, 8, PING_TAG);
    while (is_busy(fi_tinject(self->endpoint.ep, "8 bytes", 8, self->peer, PING_TAG))) poll_slots(self);
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void send_stream(struct side *self) {
    static double trips[MAX_PINGS];
    double start = seconds_now(), asked = 0, answered = start;
    long sent = 0, trip_count = 0;
    double end = start + WARM_UP_SECONDS + seconds;
    for (double now = start; now < end || !ending->has_rate || trip_count < pings; now = seconds_now()) {
        struct slot *slot = &self->slots[sent % WINDOW];
        if (!slot->is_busy) {
            for (size_t at = 0; at + sizeof sent <= size; at += STAMP_EVERY)
                memcpy(slot->bytes + at, &sent, sizeof sent);
            slot->is_busy =
                !is_busy(fi_tsend(self->endpoint.ep, slot->bytes, size, NULL, self->peer, DATA_TAG, slot));
            sent += slot->is_busy;
        }
        if (asked && !self->ping.is_busy) {
            if (now > start + WARM_UP_SECONDS && trip_count < MAX_PINGS) trips[trip_count++] = now - asked;
            asked = 0, answered = now;
        } else if (pings && !asked && now > answered + PING_PAUSE_SECONDS) {
            asked = now;
            send_ping(self);
        }
        poll_slots(self);
    }
    ending->total = sent;
    while (!ending->is_received) poll_slots(self);
    if (pings) {
        qsort(trips, trip_count, sizeof *trips, compare_times);
        printf("round trip %.3f ms\n", trips[trip_count / 2] * 1e3);
    }
}

static void receive_stream(struct side *self) {
    for (int i = 0; i < WINDOW; i++) post_receive(self, &self->slots[i], size, DATA_TAG);
    post_receive(self, &self->ping, 8, PING_TAG);
    double start = seconds_now(), first = 0, last = 0, longest_gap = 0;
    long received = 0, timed = 0;
    while (received < ending->total) {
        poll_slots(self);
        if (!self->ping.is_busy) send_ping(self);
        struct slot *slot = &self->slots[received % WINDOW];
        if (slot->is_busy) continue;
        for (size_t at = 0; at + sizeof received <= size; at += STAMP_EVERY)
            REQUIRE(memcmp(slot->bytes + at, &received, sizeof received) == 0);
        received++;
        post_receive(self, slot, size, DATA_TAG);

        double now = seconds_now();
        if (first) {
            longest_gap = now - last > longest_gap ? now - last : longest_gap;
            if (timed++ == 0) ending->has_rate = 1;
        } else if (now > start + WARM_UP_SECONDS) {
            first = now;
        }
        last = now;
    }
    ending->is_received = 1;
    printf("rate %.3f Gb/s\nlongest gap %.3f s\n", timed * size * 8e-9 / (last - first), longest_gap);
}

static void run(int rank) {
    if (namespaces) REQUIRE(setns(open(namespaces[rank], O_RDONLY), CLONE_NEWNET) == 0);
    struct side self = {.endpoint = open_endpoint(FI_TAGGED, FI_THREAD_DOMAIN), .ping.bytes = allocate(8)};
    self.peer = exchange_addresses(&self.endpoint, rank)[1 - rank];
    for (int i = 0; i < WINDOW; i++) fill_pattern(self.slots[i].bytes = allocate(size), size, 1);
    /* Threads would share the one core. */
    if (!getenv("FI_WEFT_TCP_THREADS")) pin_to_core(rank);
    barrier(&self.endpoint);
    (rank == SENDER ? send_stream : receive_stream)(&self);
    barrier(&self.endpoint);
    close_endpoint(&self.endpoint);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4 || argc == 6);
    size = strtoul(argv[1], NULL, 10);
    seconds = atof(argv[2]);
    pings = strcmp(argv[3], "ping") == 0;
    namespaces = argc == 6 ? argv + 4 : NULL;
    ending = map_shared(sizeof *ending);
    ending->total = LONG_MAX;
    run_ranks(2, run);
}
