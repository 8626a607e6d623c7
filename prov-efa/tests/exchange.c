/*
 * Two processes, each on the provider named for it, exchange checked traffic in both directions.
 * usage: exchange PROVIDER PROVIDER [gpu]   With "gpu", Weft's buffers are in CUDA memory.
 */
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "memory.h"

enum { ROOM = 4 << 20, BURST = 100, DATA = 0x1234abcd };

/* Eager, medium, long-CTS and long-read, and the edges between them. */
static const size_t SIZES[] = {0, 1, 8, 4096, 8700, 8800, 8929, 40001, 65536, 65537, 700001, 1 << 20, (3 << 20) + 5};

static int line;
static struct fid_cq *cq;
static struct fid_ep *ep;
static fi_addr_t peer;
static unsigned char *local, *exposed;
static struct fid_mr *region;
static void *descriptor;
static struct { char name[32]; uint64_t address, key; } ours, theirs;

/* The completions that have come, and the last of those that brought something. */
static int pending;
static struct fi_cq_tagged_entry arrival;

static void poll_once(void) {
    struct fi_cq_tagged_entry entry;
    struct fi_cq_err_entry error = {0};
    ssize_t count = fi_cq_read(cq, &entry, 1);
    if (count == -FI_EAVAIL && fi_cq_readerr(cq, &error, 0))
        require(false, fi_cq_strerror(cq, error.prov_errno, error.err_data, NULL, 0), error.err);
    if (count != 1) {
        usleep(10);
    } else {
        pending--;
        arrival = entry.flags & (FI_RECV | FI_REMOTE_WRITE) ? entry : arrival;
    }
}

#define POST(call) do { long posted; while ((posted = (call)) == -FI_EAGAIN) poll_once(); require(!posted, #call, posted); pending++; } while (0)
#define RUN(call) do { POST(call); finish(); } while (0)

static void finish(void) {
    while (pending > 0)
        poll_once();
}

static void barrier(void) {
    char byte = 0;
    ssize_t len;
    MUST(write(line, &byte, 1) != 1);
    while ((len = recv(line, &byte, 1, MSG_DONTWAIT)) < 0)
        poll_once();
    require(len == 1, "the other process has gone", 0);
}

static void send_with(size_t len, uint64_t flags) {
    struct iovec piece = {local, len};
    struct fi_msg_tagged message = {&piece, &descriptor, 1, peer, .tag = len, .data = DATA};
    POST(fi_tsendmsg(ep, &message, FI_COMPLETION | FI_REMOTE_CQ_DATA | flags));
}

static void messages(bool leads, size_t len) {
    for (int round = 0; round < 4; round++) {
        bool is_unexpected = round & 1, wants_receipt = round & 2;
        fill(local, len, round + !leads);
        if (!leads && !is_unexpected)
            POST(fi_trecv(ep, local, len, descriptor, FI_ADDR_UNSPEC, len, 0, NULL));
        barrier();
        if (leads)
            send_with(len, wants_receipt ? FI_DELIVERY_COMPLETE : 0);
        barrier();
        if (!leads && is_unexpected)
            POST(fi_trecv(ep, local, len, descriptor, FI_ADDR_UNSPEC, len, 0, NULL));
        finish();
        check(local, len, round);
        require(leads || (arrival.len == len && arrival.tag == len && arrival.data == DATA), "wrong completion", len);
    }
}

/* Untagged messages of mixed sizes, which the card reorders. */
static void burst(bool leads) {
    const size_t stride = ROOM / BURST;
    for (size_t index = 0; index < BURST; index++)
        fill(local + index * stride, stride, index + !leads);
    for (size_t index = 0; index < BURST; index++) {
        if (leads)
            POST(fi_send(ep, local + index * stride, stride >> index % 9, descriptor, peer, NULL));
        else
            POST(fi_recv(ep, local + index * stride, stride, descriptor, FI_ADDR_UNSPEC, NULL));
    }
    finish();
    for (size_t index = 0; index < BURST; index++)
        check(local + index * stride, stride >> index % 9, index);
}

/* At a lower level of completion, the next read could overtake it. */
static void write_and_deliver(size_t len) {
    struct fi_rma_iov range = {theirs.address, len, theirs.key};
    struct fi_msg_rma message = {&(struct iovec){local, len}, &descriptor, 1, peer, &range, 1};
    RUN(fi_writemsg(ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
}

static void write_and_read(bool leads, size_t len) {
    fill(local, len, len);
    fill(exposed, len, len + 1);
    /* The target's completion is that of the data. */
    pending += !leads;
    barrier();
    if (leads)
        POST(fi_writedata(ep, local, len, descriptor, DATA, peer, theirs.address, theirs.key, NULL));
    finish();
    if (!leads) {
        require(arrival.data == DATA && arrival.flags & FI_REMOTE_WRITE, "wrong completion of a write", len);
        check(exposed, len, len);
        fill(exposed, len, len + 2);
    }
    barrier();
    if (leads) {
        /* With no completion data, the card can write to libfabric's regions too. */
        write_and_deliver(len / 2);
        fill(local, len, len + 3);
        RUN(fi_read(ep, local, len / 2, descriptor, peer, theirs.address, theirs.key, NULL));
        check(local, len / 2, len);
        fill(local, len, len + 2);
        write_and_deliver(len / 2);
        fill(local, len, len + 3);
        RUN(fi_read(ep, local, len, descriptor, peer, theirs.address, theirs.key, NULL));
        check(local, len, len + 2);
    }
    barrier();
}

static uint64_t value_at(const uint64_t *place) {
    uint64_t value;
    copy(&value, place, sizeof value);
    return value;
}

static void atomics(bool leads) {
    uint64_t *target = (uint64_t *)exposed, *operand = (uint64_t *)local, *compare = operand + 1, *old = operand + 2;
    copy(target, &(uint64_t){40}, sizeof *target);
    copy(operand, (uint64_t[]){2, 44}, 2 * sizeof *operand);
    barrier();
    if (leads) {
        RUN(fi_atomic(ep, operand, 1, descriptor, peer, theirs.address, theirs.key, FI_UINT64, FI_SUM, NULL));
        RUN(fi_fetch_atomic(ep, operand, 1, descriptor, old, descriptor, peer, theirs.address, theirs.key, FI_UINT64, FI_SUM, NULL));
        require(value_at(old) == 42, "wrong fetched value", value_at(old));
        RUN(fi_compare_atomic(ep, operand, 1, descriptor, compare, descriptor, old, descriptor, peer, theirs.address,
                              theirs.key, FI_UINT64, FI_CSWAP, NULL));
        require(value_at(old) == 44, "wrong compared value", value_at(old));
        RUN(fi_fetch_atomic(ep, operand, 1, descriptor, old, descriptor, peer, theirs.address, theirs.key, FI_UINT64,
                            FI_ATOMIC_READ, NULL));
        require(value_at(old) == 2, "wrong read value", value_at(old));
    }
    barrier();
    require(leads || value_at(target) == 2, "wrong target value", value_at(target));
}

static void open_endpoint(const char *provider) {
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | (is_on_gpu ? FI_HMEM : 0);
    hints->addr_format = FI_ADDR_EFA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
    hints->fabric_attr->prov_name = strdup(provider);
    MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
    MUST(fi_domain(fabric, info, &domain, NULL));
    MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &cq, NULL));
    MUST(fi_endpoint(domain, info, &ep, NULL));
    MUST(fi_ep_bind(ep, &av->fid, 0));
    MUST(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    MUST(fi_enable(ep));

    local = allocate(2 * ROOM), exposed = local + ROOM;
    region = register_memory(domain, local, 2 * ROOM, ALL_ACCESS, 1, 0);
    descriptor = fi_mr_desc(region);
    ours.key = fi_mr_key(region);
    ours.address = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)exposed : ROOM;
    MUST(fi_getname(&ep->fid, ours.name, &(size_t){sizeof ours.name}));
    MUST(write(line, &ours, sizeof ours) != sizeof ours || read(line, &theirs, sizeof theirs) != sizeof theirs);
    MUST(fi_av_insert(av, theirs.name, 1, &peer, 0, NULL) != 1);
}

int main(int argc, char **argv) {
    int lines[2], status = 0;
    require(argc == 3 || argc == 4, "give two providers", argc - 1);
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, lines));
    int side = fork() == 0;
    alarm(60);
    speaker = argv[1 + side], line = lines[side];
    close(lines[!side]);
    if (argc == 4 && strcmp(speaker, "weft_efa") == 0)
        use_gpu(0);
    open_endpoint(speaker);
    for (int leader = 0; leader < 2; leader++) {
        for (size_t index = 0; index < sizeof SIZES / sizeof *SIZES; index++) {
            messages(side == leader, SIZES[index]);
            if (SIZES[index])
                write_and_read(side == leader, SIZES[index]);
        }
        burst(side == leader);
        atomics(side == leader);
    }
    barrier();
    MUST(fi_close(&ep->fid));
    MUST(fi_close(&region->fid));
    return side == 0 && (wait(&status) < 0 || status);
}
