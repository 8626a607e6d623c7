/* The Rust example ping_pong, written against libfabric's C API. It prints the latency of one hop.
 * usage: ping_pong [BYTES] [ROUNDS] */
#define _GNU_SOURCE
#include "ranks.h"

enum { TAG = 1 };

static size_t size;
static long rounds;

static void send_message(struct endpoint *self, fi_addr_t peer, void *bytes) {
    while (is_busy(fi_tsend(self->ep, bytes, size, NULL, peer, TAG, NULL)))
        completions(fi_cq_read(self->cq, NULL, 0));
}

static void post_receive(struct endpoint *self, fi_addr_t peer, void *bytes) {
    REQUIRE(fi_trecv(self->ep, bytes, size, NULL, peer, TAG, 0, NULL) == 0);
}

static void wait_for(struct endpoint *self, long count) {
    while (count > 0) count -= poll_queue(self);
}

static void run(int rank) {
    struct endpoint self = open_endpoint(FI_TAGGED | FI_DIRECTED_RECV, FI_THREAD_DOMAIN);
    fi_addr_t peer = exchange_addresses(&self, rank)[1 - rank];
    unsigned char *source = allocate(size), *sink = allocate(size);
    fill_pattern(source, size, 1);
    pin_to_core(rank);

    double start = 0;
    /* The rounds below 0 warm up. */
    for (long round = -(rounds / 10 + 1); round < rounds; round++) {
        if (round == 0) start = seconds_now();
        if (rank == 0) {
            send_message(&self, peer, source);
            post_receive(&self, peer, sink);
            wait_for(&self, 2);
        } else {
            post_receive(&self, peer, sink);
            wait_for(&self, 1);
            send_message(&self, peer, sink);
            wait_for(&self, 1);
        }
    }
    double hop = (seconds_now() - start) / rounds / 2;

    REQUIRE(holds_pattern(sink, size, 1));
    if (rank == 0) printf("%zu B in %.3f µs\n", size, hop * 1e6);
    barrier(&self);
    close_endpoint(&self);
}

int main(int argc, char **argv) {
    size = argc > 1 ? strtoul(argv[1], NULL, 10) : 8;
    rounds = argc > 2 ? atol(argv[2]) : 100000;
    REQUIRE(rounds > 0);
    run_ranks(2, run);
}
