/*
 * What weft_efa asks of a card, and what it does when the card fails. Each case runs under fake-efa,
 * whose panel shows the one and causes the other.
 * usage: on_card CASE [gpu]
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../fake-card/panel.h"
#include "node.h"

enum { MIB = 1 << 20, DATA = 0x5eed };

/* Older headers lack it. */
#define SINGLE_USE (1ULL << 41)

static struct panel *panel, before;

#define SINCE_MARK(counter) ((long)(panel->counter - before.counter))

static void mark(void) { memcpy(&before, panel, sizeof before); }

/* The cards hold back the requests from this length on, until unmute. */
static void mute_from(long len) {
    mark();
    panel->fail_from_length = len;
    panel->is_mute = true;
}

/* Returns once a request that was held back has ended. */
static void unmute(void) {
    mark();
    panel->is_mute = false;
    while (SINCE_MARK(failures) + SINCE_MARK(reads) + SINCE_MARK(writes) + SINCE_MARK(sends) == 0)
        poll_all();
}

/* Returns once a request is held back, or an operation of a's has ended. */
static void await_muted(void) {
    while (!SINCE_MARK(muted) && !a.completed && !a.failed)
        poll_all();
}

struct buffer {
    unsigned char *bytes;
    struct fid_mr *region;
    uint64_t address, key;
};

static struct buffer register_at(struct node *node, unsigned char *bytes, uint64_t access, uint64_t key, uint64_t flags) {
    struct fid_mr *region = register_memory(node->domain, bytes, MIB, access, key, flags);
    return (struct buffer){bytes, region, mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)bytes : 0, fi_mr_key(region)};
}

static struct buffer new_buffer(struct node *node) { return register_at(node, allocate(MIB), ALL_ACCESS, 1, 0); }

static void start_write(struct buffer ours, struct buffer theirs) {
    MUST(fi_write(a.ep, ours.bytes, MIB, fi_mr_desc(ours.region), a.peer, theirs.address, theirs.key, NULL));
}

/* These move a whole buffer of a's to or from one of b's, and return the error. */
static int write_to(struct buffer ours, struct buffer theirs) {
    start_write(ours, theirs);
    return outcome(&a);
}

static int read_from(struct buffer ours, struct buffer theirs) {
    MUST(fi_read(a.ep, ours.bytes, MIB, fi_mr_desc(ours.region), a.peer, theirs.address, theirs.key, NULL));
    return outcome(&a);
}

static int send_to(struct buffer ours, struct buffer theirs, size_t len) {
    MUST(fi_recv(b.ep, theirs.bytes, len, fi_mr_desc(theirs.region), b.peer, NULL));
    MUST(fi_send(a.ep, ours.bytes, len, fi_mr_desc(ours.region), a.peer, NULL));
    return outcome(&a) ?: outcome(&b);
}

static void transfer_each_way(struct buffer ours, struct buffer theirs, int seed) {
    fill(ours.bytes, MIB, seed);
    MUST(send_to(ours, theirs, MIB));
    check(theirs.bytes, MIB, seed);
    fill(ours.bytes, MIB, seed + 1);
    MUST(write_to(ours, theirs));
    check(theirs.bytes, MIB, seed + 1);
    fill(theirs.bytes, MIB, seed + 2);
    MUST(read_from(ours, theirs));
    check(ours.bytes, MIB, seed + 2);
}

static void registered_buffers_are_registered_once(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    mark();
    for (int round = 0; round < 34; round++)
        transfer_each_way(ours, theirs, round);
    require(SINCE_MARK(registrations) == 0, "102 transfers registered memory", SINCE_MARK(registrations));
    require(SINCE_MARK(reads) + SINCE_MARK(writes) >= 102, "transfers were not RDMA", SINCE_MARK(reads) + SINCE_MARK(writes));
    MUST(fi_close(&ours.region->fid) || fi_close(&theirs.region->fid));
    close_node(&a);
    close_node(&b);
    require(panel->deregistrations == panel->registrations, "memory is still registered", panel->deregistrations);
}

/* From the very first operation of a link on. */
static void long_reads_and_writes_are_rdma(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    for (int round = 0; round < 4; round++) {
        mark();
        MUST(round % 2 ? read_from(ours, theirs) : write_to(ours, theirs));
        long moved = SINCE_MARK(read_bytes) + SINCE_MARK(written_bytes);
        printf("    %s: %ld bytes by RDMA, %ld packets\n", round % 2 ? "read" : "write", moved, SINCE_MARK(sends));
        require(moved == MIB, "not all went by RDMA", moved);
        require(SINCE_MARK(sends) <= 8, "too many packets", SINCE_MARK(sends));
    }
}

static void the_target_need_not_poll(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    MUST(write_to(ours, theirs));
    warm_up();
    passive = &b;
    mark();
    fill(ours.bytes, MIB, 1);
    MUST(write_to(ours, theirs));
    fill(ours.bytes, MIB, 2);
    MUST(read_from(ours, theirs));
    check(ours.bytes, MIB, 1);
    require(SINCE_MARK(writes) == 1 && SINCE_MARK(reads) == 1, "not one write and one read", SINCE_MARK(writes));
}

static void replace_pages(unsigned char *bytes) {
    MUST(mmap(bytes, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != bytes);
}

static void unregistered_buffers_are_never_registered(void) {
    open_pair();
    unsigned char *source = allocate(MIB), *sink = allocate(MIB);
    struct buffer once[] = {register_at(&a, source, ALL_ACCESS, 1, 0), register_at(&b, sink, ALL_ACCESS, 1, 0)};
    transfer_each_way(once[0], once[1], 0);
    MUST(fi_close(&once[0].region->fid) || fi_close(&once[1].region->fid));
    mark();
    for (int round = 0; round < 10; round++) {
        replace_pages(source);
        replace_pages(sink);
        fill(source, MIB, round);
        send_message(&a, &b, source, sink, MIB);
        check(sink, MIB, round);
    }
    require(SINCE_MARK(registrations) == 0, "memory was registered", SINCE_MARK(registrations));
}

/* Programs that cache registrations keep them open over memory that they have freed. */
static void only_a_descriptor_leads_to_a_registration(void) {
    open_pair();
    struct buffer old[] = {new_buffer(&a), new_buffer(&b)};
    unsigned char *source = old[0].bytes, *sink = old[1].bytes;
    transfer_each_way(old[0], old[1], 0);
    replace_pages(source);
    replace_pages(sink);
    for (size_t len = MIB; len >= MIB / 4; len /= 4) {
        fill(source, len, 5);
        send_message(&a, &b, source, sink, len);
        check(sink, len, 5);
    }
    struct buffer ours = register_at(&a, source, ALL_ACCESS, 1, 0), theirs = register_at(&b, sink, ALL_ACCESS, 1, 0);
    fill(source, MIB, 6);
    MUST(fi_recv(b.ep, sink, MIB, NULL, b.peer, NULL));
    MUST(fi_send(a.ep, source, MIB, fi_mr_desc(ours.region), a.peer, NULL));
    MUST(outcome(&a) || outcome(&b));
    check(sink, MIB, 6);
    mark();
    transfer_each_way(ours, theirs, 7);
    require(SINCE_MARK(reads) + SINCE_MARK(writes) == 3, "the new registrations were not used", SINCE_MARK(reads));
}

static void peers_cannot_read_what_is_only_received_into(void) {
    open_pair();
    struct buffer theirs = new_buffer(&b);
    mark();
    struct buffer ours = register_at(&a, allocate(MIB), FI_RECV | FI_READ | FI_REMOTE_WRITE, 1, 0);
    require(SINCE_MARK(registrations) > 0 && SINCE_MARK(readable) == 0, "peers may read it", SINCE_MARK(readable));
    /* Weft allows all local access all the same. */
    transfer_each_way(ours, theirs, 0);
}

static void a_registration_may_be_too_long_to_pin(void) {
    open_pair();
    unsigned char *bytes = allocate(MIB);
    for (int round = 0; round < 40; round++)
        MUST(fi_close(&register_memory(a.domain, bytes, SIZE_MAX >> round % 4, ALL_ACCESS, 1, 0)->fid));
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    mark();
    transfer_each_way(ours, theirs, 0);
    require(SINCE_MARK(reads) + SINCE_MARK(writes) == 3, "later memory was not pinned", SINCE_MARK(reads));
}

/* For `ulimit -l 8192`. */
static void endpoints_come_before_registrations(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    transfer_each_way(ours, theirs, 0);
    for (int count = 0; count < 8; count++)
        new_buffer(&a);
    for (int count = 0; count < 6; count++)
        open_node(&c);
    transfer_each_way(ours, theirs, 3);
}

static void pages_may_change_without_fi_mr_allocated(void) {
    mr_mode &= ~FI_MR_ALLOCATED;
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    transfer_each_way(ours, theirs, 0);
    replace_pages(ours.bytes);
    replace_pages(theirs.bytes);
    transfer_each_way(ours, theirs, 10);
}

static void read_only_pages_are_sent_by_rdma(void) {
    open_pair();
    unsigned char *bytes = allocate(MIB);
    fill(bytes, MIB, 1);
    MUST(mprotect(bytes, MIB, PROT_READ));
    struct buffer ours = register_at(&a, bytes, FI_SEND, 1, 0), theirs = new_buffer(&b);
    mark();
    MUST(send_to(ours, theirs, MIB));
    check(theirs.bytes, MIB, 1);
    require(SINCE_MARK(read_bytes) == MIB, "the message was not read", SINCE_MARK(read_bytes));
}

static void denied(int error, const char *what) { require(error == FI_EACCES, what, error); }

static void keys_are_checked(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b), other = theirs;
    transfer_each_way(ours, theirs, 0);
    other.address++;
    denied(write_to(ours, other), "a write past the end");
    other = theirs, other.key++;
    denied(read_from(ours, other), "a read with a wrong key");

    /* The card gives the new region the old one's key, which a has kept. */
    MUST(write_to(ours, theirs));
    MUST(fi_close(&theirs.region->fid));
    other = register_at(&b, theirs.bytes, ALL_ACCESS, 1, 0);
    fill(theirs.bytes, MIB, 7);
    denied(write_to(ours, theirs), "a write to a closed region");
    denied(read_from(ours, theirs), "a read of a closed region");
    check(theirs.bytes, MIB, 7);

    other = register_at(&b, theirs.bytes, FI_REMOTE_READ, 1, 0);
    MUST(read_from(ours, other));
    denied(write_to(ours, other), "a write to a region for reading");
    other = register_at(&b, theirs.bytes, FI_REMOTE_WRITE, 1, 0);
    MUST(write_to(ours, other));
    denied(read_from(ours, other), "a read of a region for writing");
    other = register_at(&b, theirs.bytes, FI_REMOTE_WRITE, 1, SINGLE_USE);
    MUST(write_to(ours, other));
    denied(write_to(ours, other), "a second write to a single-use region");
}

static void a_chosen_key_may_move_to_other_memory(void) {
    mr_mode &= ~(FI_MR_PROV_KEY | FI_MR_VIRT_ADDR);
    open_pair();
    struct buffer ours = new_buffer(&a), first = new_buffer(&b);
    transfer_each_way(ours, first, 0);
    MUST(fi_close(&first.region->fid));
    register_at(&b, first.bytes, ALL_ACCESS, 2, 0);
    fill(first.bytes, MIB, 9);
    transfer_each_way(ours, new_buffer(&b), 3);
    check(first.bytes, MIB, 9);
}

/* The card has the write when the region closes, and gives its key to the next one. */
static void a_write_under_way_misses_the_next_region(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    mute_from(MIB);
    start_write(ours, theirs);
    await_muted();
    MUST(fi_close(&theirs.region->fid));
    register_at(&b, theirs.bytes, ALL_ACCESS, 1, 0);
    fill(theirs.bytes, MIB, 7);
    panel->is_mute = false;
    outcome(&a);
    check(theirs.bytes, MIB, 7);
}

static void a_denied_write_changes_no_range(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), first = new_buffer(&b), second = new_buffer(&b);
    struct fi_rma_iov ranges[] = {{first.address, MIB / 2, first.key}, {second.address, MIB / 2, second.key}};
    void *descriptor = fi_mr_desc(ours.region);
    struct fi_msg_rma write = {&(struct iovec){ours.bytes, MIB}, &descriptor, 1, a.peer, ranges, 2};
    fill(ours.bytes, MIB, 1);
    MUST(fi_writemsg(a.ep, &write, FI_COMPLETION) || outcome(&a));
    check(first.bytes, MIB / 2, 1);
    MUST(fi_close(&second.region->fid));
    fill(first.bytes, MIB, 2);
    MUST(fi_writemsg(a.ep, &write, FI_COMPLETION));
    denied(outcome(&a), "a write to an open region and a closed one");
    check(first.bytes, MIB, 2);
}

static void a_refused_key_is_asked_for_again(void) {
    mr_mode &= ~(FI_MR_PROV_KEY | FI_MR_VIRT_ADDR);
    open_pair();
    struct buffer ours = new_buffer(&a);
    const uint64_t accesses[] = {FI_REMOTE_READ, FI_REMOTE_WRITE}, flags[] = {0, SINGLE_USE};
    for (int key = 0; key < 2; key++) {
        struct buffer theirs = register_at(&b, allocate(MIB), accesses[key], key, flags[key]);
        write_to(ours, theirs);
        MUST(fi_close(&theirs.region->fid));
        theirs = register_at(&b, theirs.bytes, ALL_ACCESS, key, 0);
        for (mark(); !SINCE_MARK(writes); usleep(50000))
            MUST(write_to(ours, theirs));
    }
}

/* The region closes between the write and the packet that tells of it, and another gets its key. */
static void a_write_that_has_landed_succeeds(void) {
    mr_mode &= ~(FI_MR_PROV_KEY | FI_MR_VIRT_ADDR);
    open_pair();
    struct buffer ours = new_buffer(&a);
    struct fid_cntr *counter;
    MUST(fi_cntr_open(b.domain, &(struct fi_cntr_attr){0}, &counter, NULL));
    for (int is_replaced = 0; is_replaced < 2; is_replaced++) {
        struct buffer theirs = register_at(&b, allocate(MIB), ALL_ACCESS, is_replaced, 0);
        MUST(write_to(ours, theirs));
        fill(ours.bytes, MIB, 1);
        panel->fail_to_length = MIB - 1;
        mute_from(0);
        MUST(fi_writedata(a.ep, ours.bytes, MIB, fi_mr_desc(ours.region), DATA, a.peer, 0, theirs.key, NULL));
        while (!SINCE_MARK(writes))
            poll_all();
        MUST(fi_close(&theirs.region->fid));
        if (is_replaced)
            MUST(fi_mr_bind(register_at(&b, allocate(MIB), ALL_ACCESS, theirs.key, 0).region, &counter->fid, FI_REMOTE_WRITE));
        panel->is_mute = false;
        succeeds(&a);
        succeeds(&b);
        check(theirs.bytes, MIB, 1);
        require(b.entry.data == DATA && b.entry.len == MIB, "wrong completion", b.entry.len);
        require(fi_cntr_read(counter) == 0, "the next region counted it", fi_cntr_read(counter));
    }
}

static void the_target_gets_data_and_counts(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    fill(ours.bytes, MIB, 1);
    mark();
    MUST(fi_writedata(a.ep, ours.bytes, MIB, fi_mr_desc(ours.region), DATA, a.peer, theirs.address, theirs.key, NULL));
    succeeds(&b);
    check(theirs.bytes, MIB, 1);
    require(b.entry.data == DATA && b.entry.len == MIB && b.entry.flags & FI_REMOTE_WRITE, "wrong completion", b.entry.len);
    succeeds(&a);

    /* By now a has been told that nothing is counted. */
    struct fid_cntr *counter;
    MUST(fi_cntr_open(b.domain, &(struct fi_cntr_attr){0}, &counter, NULL));
    MUST(fi_mr_bind(theirs.region, &counter->fid, FI_REMOTE_WRITE));
    for (uint64_t count = 1; count <= 3; count++) {
        MUST(write_to(ours, theirs));
        require(fi_cntr_read(counter) == count, "a write was not counted once", fi_cntr_read(counter));
    }
    require(SINCE_MARK(read_bytes) + SINCE_MARK(written_bytes) == 4 * MIB, "not all went by RDMA", SINCE_MARK(written_bytes));
}

static void a_failed_registration_is_tried_again(void) {
    open_pair();
    struct buffer theirs = new_buffer(&b);
    panel->fail_registration = ENOMEM;
    struct buffer unlucky = register_at(&a, allocate(MIB), FI_WRITE, 1, 0), ours = new_buffer(&a);
    mark();
    MUST(write_to(ours, theirs));
    require(SINCE_MARK(writes) == 1, "one failure has cost other memory its RDMA", SINCE_MARK(writes));
    fill(unlucky.bytes, MIB, 1);
    while (SINCE_MARK(writes) == 1) {
        MUST(write_to(unlucky, theirs));
        check(theirs.bytes, MIB, 1);
    }
}

static void short_gpu_messages_need_no_registration_and_no_staging(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    warm_up();
    mark();
    for (size_t len = 1; len < MIB / 4; len *= 8) {
        long gathered = panel->gathered_sends;
        fill(ours.bytes, len, len);
        MUST(send_to(ours, theirs, len));
        check(theirs.bytes, len, len);
        require(panel->gathered_sends > gathered, "the card did not take the bytes itself", len);
    }
    require(SINCE_MARK(registrations) == 0, "memory was registered", SINCE_MARK(registrations));
}

/* The receiver's answer is held up, so the cancel is forced. Its read must not find the new bytes. */
static void a_cancelled_send_is_not_read(void) {
    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    warm_up();
    fill(theirs.bytes, MIB, 1);
    mute_from(MIB);
    MUST(fi_recv(b.ep, theirs.bytes, MIB, fi_mr_desc(theirs.region), b.peer, NULL));
    MUST(fi_send(a.ep, ours.bytes, MIB, fi_mr_desc(ours.region), a.peer, &ours));
    /* Messages are matched in order, so after this one the read is posted. */
    send_message(&a, &b, NULL, NULL, 0);
    panel->fail_from_length = 0;
    MUST(fi_cancel(&a.ep->fid, &ours));
    int error = outcome(&a);
    require(error == FI_ECANCELED, "the send was not cancelled", error);
    fill(ours.bytes, MIB, 2);
    panel->is_mute = false;
    require(outcome(&b) != 0, "the cancelled message was received", 0);
    check(theirs.bytes, MIB, 1);
    transfer_each_way(ours, theirs, 3);
}

/* Posts share a doorbell if they follow each other closely, and a loaded machine must not matter. */
static __thread bool is_clock_stopped;

int clock_gettime(clockid_t clock, struct timespec *time) {
    static __thread struct timespec last;
    if (clock != CLOCK_MONOTONIC)
        return syscall(SYS_clock_gettime, clock, time);
    if (!is_clock_stopped)
        syscall(SYS_clock_gettime, clock, &last);
    *time = last;
    return 0;
}

/* Returns the doorbells that 64 sends ring. The progress thread may add one by sending a batch early. */
static long burst(uint64_t more) {
    enum { COUNT = 64 };
    char bytes[COUNT][8] = {0};
    for (int index = 0; index < COUNT; index++)
        MUST(fi_recv(b.ep, bytes[index], 8, NULL, b.peer, NULL));
    passive = &b;
    mark();
    is_clock_stopped = true;
    struct fi_msg message = {&(struct iovec){"8 bytes", 8}, NULL, 1, a.peer};
    for (int index = 0; index < COUNT; index++)
        MUST(fi_sendmsg(a.ep, &message, FI_COMPLETION | (index < COUNT - 1 ? more : 0)));
    is_clock_stopped = false;
    for (int index = 0; index < COUNT; index++)
        succeeds(&a);
    long doorbells = SINCE_MARK(send_doorbells);
    passive = NULL;
    for (int index = 0; index < COUNT; index++)
        succeeds(&b);
    require(SINCE_MARK(inline_sends) >= COUNT, "the sends were not inline", SINCE_MARK(inline_sends));
    require(SINCE_MARK(receive_doorbells) <= 4, "receives were not posted in batches", SINCE_MARK(receive_doorbells));
    return doorbells;
}

static void a_burst_shares_doorbells(void) {
    open_pair();
    long announced = 64, first = 64, next = 64;
    for (int attempt = 0; attempt < 100 && (announced > 4 || first > 5 || next > 4); attempt++) {
        warm_up();
        announced = burst(FI_MORE);
        warm_up();
        first = burst(0);
        next = burst(0);
    }
    printf("    64 sends: %ld doorbells with FI_MORE; without, %ld after a burst and %ld after lone sends\n", announced, next, first);
    /* A lone send leaves at once, and the other 63 need four doorbells of 16. */
    require(announced > 0 && announced <= 4 && next <= 4 && first <= 5, "too many doorbells", announced);
}

/* Both ends must hear of it, or they hang until the alarm. */
static void fail_one_packet(atomic_long *fault, int status, struct node *finder) {
    static char bytes[100000];
    open_pair();
    warm_up();
    MUST(fi_recv(b.ep, bytes, sizeof bytes, NULL, b.peer, NULL));
    panel->fail_from_length = 1000;
    *fault = status;
    MUST(fi_send(a.ep, bytes, sizeof bytes, NULL, a.peer, NULL));
    require(outcome(&a) && outcome(&b), "an end did not fail", status);
    char wanted[40] = "does not know";
    if (status <= 18)
        sprintf(wanted, "EFA status %d,", status);
    require(strstr(finder->error_text, wanted), finder->error_text, status);
    close_node(&a);
    close_node(&b);
}

static void every_status_fails_both_ends_and_is_named(void) {
    /* Status 10 is no failure, and 99 is none that a card has. */
    static const int statuses[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15, 18, 99};
    for (size_t index = 0; index < sizeof statuses / sizeof *statuses; index++)
        fail_one_packet(&panel->fail_request, statuses[index], &a);
    fail_one_packet(&panel->fail_receive, 5, &b);

    open_pair();
    struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
    fill(ours.bytes, MIB, 1);
    panel->fail_request = 10;
    MUST(send_to(ours, theirs, 5000));
    check(theirs.bytes, 5000, 1);
    panel->fail_request = 15;
    require(read_from(ours, theirs) == FI_EHOSTUNREACH && strstr(a.error_text, "security group"), a.error_text, a.error);
}

/* Opens a link that times out soon, with a buffer at each end. */
static void open_impatient_pair(struct buffer *ours, struct buffer *theirs) {
    setenv("FI_WEFT_TIMEOUT", "2s", true);
    open_pair();
    *ours = new_buffer(&a), *theirs = new_buffer(&b);
    transfer_each_way(*ours, *theirs, 0);
}

static void timed_out(int error) { require(error == FI_ETIMEDOUT, "it did not time out", error); }

static void a_read_that_timed_out_fills_nothing(void) {
    struct buffer ours, theirs;
    open_impatient_pair(&ours, &theirs);
    fill(ours.bytes, MIB, 5);
    mute_from(MIB);
    timed_out(read_from(ours, theirs));
    unmute();
    check(ours.bytes, MIB, 5);
}

static void a_write_that_timed_out_takes_nothing(void) {
    struct buffer ours, theirs;
    open_impatient_pair(&ours, &theirs);
    fill(theirs.bytes, MIB, 5);
    mute_from(MIB);
    timed_out(write_to(ours, theirs));
    fill(ours.bytes, MIB, 6);
    unmute();
    check(theirs.bytes, MIB, 5);
}

/* Only the packets that the card gathers from the buffer are as long as this. */
static void a_send_that_timed_out_takes_nothing(void) {
    struct buffer ours, theirs;
    open_impatient_pair(&ours, &theirs);
    mute_from(8928);
    timed_out(send_to(ours, theirs, MIB / 4));
    require(SINCE_MARK(muted) > 0, "no packet was held back", 0);
    unmute();
    require(SINCE_MARK(gathered_sends) == 0, "the card took bytes afterwards", SINCE_MARK(gathered_sends));
}

static void a_lost_request_times_out_among_others(void) {
    struct buffer ours, theirs;
    open_impatient_pair(&ours, &theirs);
    mute_from(MIB);
    start_write(ours, theirs);
    for (; !a.failed; usleep(10000)) {
        fi_inject(a.ep, NULL, 0, a.peer);
        poll_all();
    }
    timed_out(outcome(&a));
}

/* The timeout revokes the registration that a message to c waits to be read from. */
static void a_timeout_spares_other_links(void) {
    struct buffer ours, theirs;
    open_impatient_pair(&ours, &theirs);
    fi_addr_t peer = a.peer;
    open_node(&c);
    introduce(&a, &c);
    introduce(&c, &a);
    struct buffer other = new_buffer(&c);
    fill(ours.bytes, MIB, 5);
    MUST(fi_send(a.ep, ours.bytes, MIB, fi_mr_desc(ours.region), a.peer, NULL));
    a.peer = peer;
    mute_from(MIB);
    timed_out(write_to(ours, theirs));
    unmute();
    MUST(fi_recv(c.ep, other.bytes, MIB, fi_mr_desc(other.region), c.peer, NULL));
    succeeds(&c);
    succeeds(&a);
    check(other.bytes, MIB, 5);
}

static void *unmute_soon(void *unused) {
    usleep(100000);
    panel->is_mute = false;
    return NULL;
}

/* The target's card reads a write to a single-use region, so closing the region waits for that card. */
static void a_card_that_recovers_is_awaited_again(void) {
    open_pair();
    struct buffer ours = new_buffer(&a);
    for (int recovers = 0; recovers < 2; recovers++) {
        struct buffer theirs = register_at(&b, allocate(MIB), ALL_ACCESS, 1, SINGLE_USE);
        pthread_t thread;
        mute_from(MIB);
        start_write(ours, theirs);
        await_muted();
        MUST(recovers && pthread_create(&thread, NULL, unmute_soon, NULL));
        MUST(fi_close(&theirs.region->fid));
        require(panel->is_mute == !recovers, "closing did not wait for the card", 0);
        denied(outcome(&a), "a write to a region that closed");
        if (!recovers)
            unmute();
        warm_up();
    }
}

static long queue_pairs(void) {
    long count = 0;
    for (int card = 0; card < MAX_CARDS; card++)
        count += panel->queue_pairs[card];
    return count;
}

/* Prints how many queue pairs each of four cards has, while four processes have two endpoints each. */
static void four_ranks(void) {
    int ready[2], stay[2];
    char byte;
    MUST(pipe(ready) || pipe(stay));
    for (int rank = 0; rank < 4; rank++) {
        if (fork() == 0) {
            close(stay[1]);
            if (getenv("GPU"))
                use_gpu(atoi(getenv("GPU")));
            domain_name = getenv("DOMAIN");
            open_pair();
            close(ready[1]);
            _exit(read(stay[0], &byte, 1));
        }
    }
    close(ready[1]);
    MUST(read(ready[0], &byte, 1));
    for (int card = 0; card < 4; card++)
        printf("%ld%c", (long)panel->queue_pairs[card], card < 3 ? ' ' : '\n');
}

static void domains(void) {
    for (struct fi_info *info = answers(); info; info = info->next) {
        struct fi_pci_attr pci = info->nic->bus_attr->attr.pci;
        printf("%s %s %02x:%02x %zu\n", info->domain_attr->name, info->nic->device_attr->name, pci.bus_id, pci.device_id,
               info->nic->link_attr->speed);
    }
}

static void a_child_keeps_nothing_of_the_card(void) {
    int stay[2];
    char byte;
    MUST(pipe(stay));
    pid_t parent = fork();
    if (parent == 0) {
        close(stay[1]);
        open_pair();
        struct buffer ours = new_buffer(&a), theirs = new_buffer(&b);
        /* One child closes what it has inherited, and one outlives its parent. */
        if (fork() == 0) {
            fi_close(&ours.region->fid);
            fi_close(&a.ep->fid);
            exit(0);
        }
        wait(NULL);
        transfer_each_way(ours, theirs, 0);
        if (fork() == 0)
            _exit(read(stay[0], &byte, 1));
        raise(SIGKILL);
    }
    int status;
    require(waitpid(parent, &status, 0) == parent && WIFSIGNALED(status), "the parent failed", status);
    while (queue_pairs() > 0)
        usleep(1000);
}

static pthread_barrier_t start;

static void *open_at_once(void *node) {
    prepare_node(node);
    pthread_barrier_wait(&start);
    MUST(fi_enable(((struct node *)node)->ep));
    return NULL;
}

/* For several cards. */
static void endpoints_that_race_share_a_card(void) {
    enum { COUNT = 8 };
    static struct node nodes[COUNT];
    pthread_t threads[COUNT];
    panel->open_delay = 200000;
    pthread_barrier_init(&start, NULL, COUNT);
    for (int index = 0; index < COUNT; index++)
        MUST(pthread_create(&threads[index], NULL, open_at_once, &nodes[index]));
    for (int index = 0; index < COUNT; index++)
        pthread_join(threads[index], NULL);
    for (int card = 0; card < MAX_CARDS; card++)
        require(panel->queue_pairs[card] % COUNT == 0, "a card has only some of them", panel->queue_pairs[card]);
}

/* Prints what ibv_is_fork_initialized says: 0 for no, and 1 for yes. */
static void fork_protection(void) {
    open_node(&a);
    printf("%d\n", ((int (*)(void))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_is_fork_initialized"))());
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    static const struct { const char *name; void (*run)(void); } cases[] = {
        CASE(registered_buffers_are_registered_once),
        CASE(long_reads_and_writes_are_rdma),
        CASE(the_target_need_not_poll),
        CASE(unregistered_buffers_are_never_registered),
        CASE(pages_may_change_without_fi_mr_allocated),
        CASE(read_only_pages_are_sent_by_rdma),
        CASE(keys_are_checked),
        CASE(a_chosen_key_may_move_to_other_memory),
        CASE(the_target_gets_data_and_counts),
        CASE(a_failed_registration_is_tried_again),
        CASE(short_gpu_messages_need_no_registration_and_no_staging),
        CASE(a_cancelled_send_is_not_read),
        CASE(a_burst_shares_doorbells),
        CASE(every_status_fails_both_ends_and_is_named),
        CASE(a_read_that_timed_out_fills_nothing),
        CASE(a_write_that_timed_out_takes_nothing),
        CASE(a_send_that_timed_out_takes_nothing),
        CASE(a_lost_request_times_out_among_others),
        CASE(a_timeout_spares_other_links),
        CASE(a_card_that_recovers_is_awaited_again),
        CASE(only_a_descriptor_leads_to_a_registration),
        CASE(peers_cannot_read_what_is_only_received_into),
        CASE(a_registration_may_be_too_long_to_pin),
        CASE(endpoints_come_before_registrations),
        CASE(a_write_under_way_misses_the_next_region),
        CASE(a_denied_write_changes_no_range),
        CASE(a_refused_key_is_asked_for_again),
        CASE(a_write_that_has_landed_succeeds),
        CASE(endpoints_that_race_share_a_card),
        CASE(four_ranks),
        CASE(domains),
        CASE(a_child_keeps_nothing_of_the_card),
        CASE(fork_protection),
    };
    require(argc >= 2 && getenv(PANEL_VARIABLE), "name a case, and run it under fake-efa", argc);
    panel = mmap(NULL, sizeof *panel, PROT_READ | PROT_WRITE, MAP_SHARED, open(getenv(PANEL_VARIABLE), O_RDWR), 0);
    speaker = argv[1];
    alarm(60);
    if (argc > 2)
        use_gpu(0);
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {
        if (strcmp(cases[index].name, argv[1]) == 0) {
            cases[index].run();
            require(panel->stale_accesses == 0, "the card used an outdated registration", panel->stale_accesses);
            return 0;
        }
    }
    require(false, "there is no such case", 0);
}
