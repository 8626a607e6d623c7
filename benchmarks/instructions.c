/* Moves 8 bytes between two endpoints of one thread, for scripts/instructions.sh to count under
 * callgrind. Each counted call has a function to itself, and each batch ends with a dump.
 * usage: instructions domain|safe host|hmem|msg
 * With hmem the endpoints ask for FI_HMEM, and with msg they are connected ones. */
#define _GNU_SOURCE
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <string.h>
#include <valgrind/callgrind.h>

#include "endpoint.h"

enum { FIRST_WARM_UP = 200000, WARM_UP = 500, BATCHES = 9, ROUNDS = 256, TAG = 7, KEY = 9 };

static struct endpoint initiator, target;
static fi_addr_t peer;
static struct fi_cq_tagged_entry entries[CQ_BATCH];
/* The initiator's word, the target's, and the operand of the atomics. */
static uint64_t local, remote;
static uint64_t one = 1;

static struct iovec local_iov = {&local, 8}, remote_iov = {&remote, 8};
static struct fi_ioc one_ioc = {&one, 1};
static struct fi_rma_iov rma_iov = {.len = 8, .key = KEY};
static struct fi_rma_ioc rma_ioc = {.count = 1, .key = KEY};
static struct fi_msg_tagged send_msg = {
    .msg_iov = &local_iov, .iov_count = 1, .tag = TAG, .context = &local};
static struct fi_msg_tagged recv_msg = {
    .msg_iov = &remote_iov, .iov_count = 1, .addr = FI_ADDR_UNSPEC, .tag = TAG, .context = &remote};
static struct fi_msg_rma rma_msg = {
    .msg_iov = &local_iov, .iov_count = 1, .rma_iov = &rma_iov, .rma_iov_count = 1,
    .context = &local};
static struct fi_msg_atomic atomic_msg = {
    .msg_iov = &one_ioc, .iov_count = 1, .rma_iov = &rma_ioc, .rma_iov_count = 1,
    .datatype = FI_UINT64, .op = FI_SUM, .context = &local};

typedef ssize_t call(void);

/* Defines count_NAME. The empty statement keeps the call from becoming a jump, and noipa keeps
 * functions with one body apart. */
#define COUNTED(name, expression)                              \
    __attribute__((noipa)) static ssize_t count_##name(void) { \
        ssize_t returned = expression;                         \
        __asm__ volatile("" ::: "memory");                     \
        return returned;                                       \
    }


COUNTED(tinject, fi_tinject(initiator.ep, &local, 8, peer, TAG))
COUNTED(tsend, fi_tsend(initiator.ep, &local, 8, NULL, peer, TAG, &local))
COUNTED(tsendmsg, fi_tsendmsg(initiator.ep, &send_msg, FI_COMPLETION))
COUNTED(trecv, fi_trecv(target.ep, &remote, 8, NULL, FI_ADDR_UNSPEC, TAG, 0, &remote))
COUNTED(trecvmsg, fi_trecvmsg(target.ep, &recv_msg, FI_COMPLETION))
COUNTED(write, fi_write(initiator.ep, &local, 8, NULL, peer, 0, KEY, &local))
COUNTED(writemsg, fi_writemsg(initiator.ep, &rma_msg, FI_COMPLETION))
COUNTED(read, fi_read(initiator.ep, &local, 8, NULL, peer, 0, KEY, &local))
COUNTED(readmsg, fi_readmsg(initiator.ep, &rma_msg, FI_COMPLETION))
COUNTED(atomic, fi_atomic(initiator.ep, &one, 1, NULL, peer, 0, KEY, FI_UINT64, FI_SUM, &local))
COUNTED(atomicmsg, fi_atomicmsg(initiator.ep, &atomic_msg, FI_COMPLETION))
COUNTED(fetch_atomic, fi_fetch_atomic(initiator.ep, &one, 1, NULL, &local, NULL, peer, 0, KEY,
                                      FI_UINT64, FI_SUM, &local))
COUNTED(target_poll, fi_cq_read(target.cq, entries, CQ_BATCH))
COUNTED(initiator_poll, fi_cq_read(initiator.cq, entries, CQ_BATCH))
COUNTED(empty_poll, fi_cq_read(target.cq, entries, CQ_BATCH))

struct scenario {
    const char *name;
    void (*round)(const struct scenario *);
    call *post, *receive;
};

static void post(call *operation) {
    while (is_busy(operation())) {
        completions(fi_cq_read(initiator.cq, NULL, 0));
        completions(fi_cq_read(target.cq, NULL, 0));
    }
}

static void message(const struct scenario *scenario) {
    local++;
    REQUIRE(scenario->receive() == 0);
    post(scenario->post);
    long sends = scenario->post != count_tinject;
    while (completions(count_target_poll()) == 0) sends -= poll_queue(&initiator);
    REQUIRE(remote == local);
    if (scenario->post == count_tinject) {
        REQUIRE(count_empty_poll() == -FI_EAGAIN);
        REQUIRE(poll_queue(&initiator) == 0);
    }
    while (sends > 0) sends -= completions(count_initiator_poll());
}

/* Posts an RMA or atomic operation, and polls both sides until both words are as expected. */
static void one_sided(call *operation, uint64_t expected_local, uint64_t expected_remote) {
    post(operation);
    for (long pending = 1; pending > 0 || remote != expected_remote;) {
        REQUIRE(count_target_poll() == -FI_EAGAIN);
        pending -= completions(count_initiator_poll());
    }
    REQUIRE(local == expected_local);
}

static void write_word(const struct scenario *scenario) {
    local = remote + 1;
    one_sided(scenario->post, local, local);
}

static void read_word(const struct scenario *scenario) {
    remote = local + 1;
    one_sided(scenario->post, remote, remote);
}

static void add(const struct scenario *scenario) {
    one_sided(scenario->post, local, remote + 1);
}

static void fetch_and_add(const struct scenario *scenario) {
    one_sided(scenario->post, remote, remote + 1);
}

static const struct scenario MESSAGES[] = {
    {"tinject", message, count_tinject, count_trecv},
    {"tsend", message, count_tsend, count_trecv},
    {"tsendmsg", message, count_tsendmsg, count_trecvmsg},
    {0},
};

static const struct scenario ONE_SIDED[] = {
    {"write", write_word, count_write, NULL},
    {"writemsg", write_word, count_writemsg, NULL},
    {"read", read_word, count_read, NULL},
    {"readmsg", read_word, count_readmsg, NULL},
    {"atomic", add, count_atomic, NULL},
    {"atomicmsg", add, count_atomicmsg, NULL},
    {"fetch_atomic", fetch_and_add, count_fetch_atomic, NULL},
    {0},
};

static void run(const struct scenario *scenarios, enum fi_ep_type type, uint64_t caps,
                enum fi_threading threading) {
    if (type == FI_EP_MSG) {
        open_connection(&initiator, &target, caps, threading);
        peer = FI_ADDR_UNSPEC;
    } else {
        initiator = open_endpoint(caps, threading);
        target = open_endpoint(caps, threading);
        peer = insert_peer(&initiator, target.name);
        insert_peer(&target, initiator.name);
    }
    send_msg.addr = rma_msg.addr = atomic_msg.addr = peer;
    struct fid_mr *region = NULL;
    if (caps & FI_RMA) {
        uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE;
        REQUIRE(fi_mr_reg(target.domain, &remote, 8, access, 0, KEY, 0, &region, NULL) == 0);
    }

    /* This connects, and lets the provider settle on its path for busy peers. */
    for (int i = 0; i < FIRST_WARM_UP; i++) scenarios->round(scenarios);
    CALLGRIND_START_INSTRUMENTATION;
    for (const struct scenario *scenario = scenarios; scenario->name; scenario++) {
        for (int i = 0; i < WARM_UP; i++) scenario->round(scenario);
        char label[64];
        snprintf(label, sizeof label, "%s %d", scenario->name, ROUNDS);
        CALLGRIND_ZERO_STATS;
        for (int batch = 0; batch < BATCHES; batch++) {
            for (int i = 0; i < ROUNDS; i++) scenario->round(scenario);
            CALLGRIND_DUMP_STATS_AT(label);
        }
    }

    CALLGRIND_STOP_INSTRUMENTATION;
    REQUIRE(!region || fi_close(&region->fid) == 0);
    close_endpoint(&initiator);
    close_endpoint(&target);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    enum fi_threading threading = strcmp(argv[1], "safe") ? FI_THREAD_DOMAIN : FI_THREAD_SAFE;
    uint64_t hmem = strcmp(argv[2], "hmem") ? 0 : FI_HMEM;
    enum fi_ep_type type = strcmp(argv[2], "msg") ? FI_EP_RDM : FI_EP_MSG;
    run(MESSAGES, type, FI_TAGGED | hmem, threading);
    run(ONE_SIDED, type, FI_RMA | FI_ATOMIC | hmem, threading);
}
