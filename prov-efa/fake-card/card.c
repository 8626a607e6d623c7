/*
 * The card: it reads the work-queue entries that libefa writes, and writes the completions that
 * libefa reads. The layouts are those of rdma-core's providers/efa/efa_io_defs.h.
 *
 * Each request takes a step or not by chance. So packets overtake each other, a reply can complete
 * before its request, buffers are read late, and the bytes of a read or write land back to front.
 */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "host.h"

enum operation { SEND, RDMA_READ, RDMA_WRITE };
enum queue_type { SEND_QUEUE = 1, RECEIVE_QUEUE = 2 };

enum status {
    OK = 0,
    FLUSHED = 1,
    INTERNAL_ERROR = 2,
    UNSUPPORTED = 3,
    BAD_HANDLE = 4,
    BAD_LOCAL_KEY = 5,
    TOO_LONG = 6,
    BAD_REMOTE_KEY = 7,
    NO_SUCH_QP = 9,
    NOT_READY = 10,
    RECEIVE_TOO_SHORT = 11,
    UNKNOWN_PEER = 14,
    UNREACHABLE = 15,
    /* Not one of the card's: the request needs more steps. */
    UNFINISHED = -1,
};

enum { UNKNOWN_HANDLE = 0xffff, RETRY_FOR_EVER = 7, RETRY_MICROSECONDS = 100, RDMA_STEP = 256 << 10 };

/* One request in this many starts late, so that a sender who is slow is reordered too. */
enum { DETOUR_ODDS = 16, DETOUR_MICROSECONDS = 300 };

struct buffer {
    uint32_t len, key;
    uint64_t address;
};

struct send_entry {
    uint16_t id;
    uint8_t operation : 4, has_immediate : 1, is_inline : 1, is_extended : 1, is_meta : 1;
    uint8_t phase : 1, : 1, is_first : 1, is_last : 1, wants_completion : 1, : 3;
    uint16_t destination;
    /* Of the inline bytes, or of the list of buffers. */
    uint16_t len;
    uint32_t immediate;
    uint16_t ah, : 16;
    uint32_t qkey;
    uint8_t reserved[12];
    union {
        uint8_t bytes[INLINE_SIZE];
        struct buffer gather[2];
        struct { struct buffer remote, local; };
    };
};

struct receive_entry {
    uint64_t address;
    uint16_t id, len;
    uint32_t key : 24, : 6, is_first : 1, is_last : 1;
};

struct completion {
    uint16_t id;
    uint8_t status;
    /* From the lowest bit: the phase, two of queue_type, has-immediate, three of operation. */
    uint8_t flags;
    uint16_t qp, len, ah, source_qp;
    uint32_t immediate;
    union {
        uint16_t len_high;
        uint8_t source_gid[16];
    };
};

_Static_assert(sizeof(struct send_entry) == SEND_ENTRY_SIZE, "libefa's layout");
_Static_assert(sizeof(struct receive_entry) == RECEIVE_ENTRY_SIZE, "libefa's layout");
_Static_assert(sizeof(struct completion) == 32, "libefa's layout");

struct request {
    struct send_entry entry;
    /* Once it is known, the completion follows at a later step. */
    enum status status;
    uint32_t moved, retries;
    uint64_t not_before;
    bool is_spared;
    struct request *next;
};

static uint8_t in_flight[RDMA_STEP];

static uint64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000ull + now.tv_nsec / 1000;
}

static uint32_t read_doorbell(struct area doorbell) {
    return __atomic_load_n((uint32_t *)doorbell.bytes, __ATOMIC_ACQUIRE);
}

/* The entries that the doorbell has announced and the card has not taken. */
static uint16_t waiting_entries(const struct work_queue *queue) {
    uint16_t count = read_doorbell(queue->doorbell) - queue->consumed;
    if (count <= queue->depth)
        return count;
    misuse("a doorbell announced more entries than its queue holds");
    return 0;
}

static uint8_t completion_flags(enum queue_type queue, const struct send_entry *entry) {
    return queue << 1 | (queue == RECEIVE_QUEUE && entry->has_immediate) << 3 | entry->operation << 4;
}

/* The phase bit publishes an entry, so it is written last. */
static void complete(struct cq *cq, struct completion completion) {
    struct completion *place = (void *)(cq->ring.bytes + cq->produced % cq->depth * cq->entry_size);
    uint8_t flags = completion.flags | (cq->produced / cq->depth % 2 == 0);
    completion.flags = place->flags;
    memcpy(place, &completion, cq->entry_size);
    __atomic_store_n(&place->flags, flags, __ATOMIC_RELEASE);
    cq->produced++;
    panel->failures += completion.status != OK && completion.status != NOT_READY;
}

/*
 * The doorbell holds the consumer's index and, in bits 29 and 30, how many events it has taken. Its
 * arm bit may be overwritten before it is seen here, so a queue counts as armed once its last event
 * has been taken.
 */
static void notify(struct cq *cq) {
    uint32_t doorbell = read_doorbell(cq->doorbell);
    bool is_armed = (doorbell >> 29 & 3) == cq->events % 4;
    if (is_armed && (uint16_t)doorbell != (uint16_t)cq->produced)
        cq->events += write(cq->channel, &cq->user_handle, sizeof cq->user_handle) > 0;
}

/* The number by which `target` knows the card of `sender`. */
static uint16_t handle_for(const struct qp *target, const struct qp *sender) {
    const struct card *card = target->owner->card;
    for (int number = 0; number < card->ah_end; number++) {
        const struct ah *ah = card->ahs[number];
        if (ah && ah->pd == target->pd && !memcmp(ah->gid, sender->owner->card->gid, 16))
            return number;
    }
    return UNKNOWN_HANDLE;
}

static enum status find_target(const struct qp *qp, const struct send_entry *entry, struct qp **target) {
    const struct ah *ah = entry->ah < MAX_AHS ? qp->owner->card->ahs[entry->ah] : NULL;
    if (!ah || ah->pd != qp->pd)
        return BAD_HANDLE;
    for (struct card *card = cards; card < cards + options.cards; card++) {
        if (!memcmp(card->gid, ah->gid, 16)) {
            *target = entry->destination < MAX_QPS ? card->qps[entry->destination] : NULL;
            bool receives = *target && ((*target)->state == QP_READY_TO_RECEIVE || (*target)->state == QP_READY_TO_SEND);
            return receives && (*target)->qkey == entry->qkey ? OK : NO_SUCH_QP;
        }
    }
    return UNREACHABLE;
}

static uint64_t length_of(const struct send_entry *entry) {
    if (entry->operation != SEND)
        return entry->remote.len;
    if (entry->is_inline)
        return entry->len;
    return (entry->len > 0 ? entry->gather[0].len : 0) + (uint64_t)(entry->len > 1 ? entry->gather[1].len : 0);
}

/* Settled when the card fetches the request. */
static bool spares(const struct send_entry *entry) {
    long len = length_of(entry);
    if (len < panel->fail_from_length || (panel->fail_to_length && len > panel->fail_to_length))
        return true;
    return panel->spared_requests > 0 && panel->spared_requests--;
}

/* The status that a test has asked for, once. */
static enum status injected(atomic_long *fault, const struct request *request) {
    return *fault && !request->is_spared ? atomic_exchange(fault, OK) : OK;
}

/* Takes one of the target's receives for a packet, whose bytes are in flight, or for a write's immediate. */
static enum status deliver(const struct qp *qp, const struct request *request, struct qp *target) {
    const struct send_entry *entry = &request->entry;
    if (!waiting_entries(&target->receive))
        return NOT_READY;
    struct work_queue *queue = &target->receive;
    const struct receive_entry receive = ((struct receive_entry *)queue->ring.bytes)[queue->consumed++ % queue->depth];
    uint64_t len = length_of(entry);
    struct completion completion = {
        .id = receive.id,
        .flags = completion_flags(RECEIVE_QUEUE, entry),
        .qp = target->number,
        .len = len,
        .ah = handle_for(target, qp),
        .source_qp = qp->number,
        .immediate = entry->immediate,
    };
    enum status status = OK;
    if (entry->operation == SEND) {
        struct ah *ah = completion.ah == UNKNOWN_HANDLE ? NULL : target->owner->card->ahs[completion.ah];
        if (ah && ah->packets_until_known > 0) {
            ah->packets_until_known--;
            completion.ah = UNKNOWN_HANDLE;
        }
        if (completion.ah == UNKNOWN_HANDLE && queue->cq->names_senders)
            memcpy(completion.source_gid, qp->owner->card->gid, 16);

        const struct mr *mr = find_mr(target, receive.key, receive.address, receive.len, LOCAL_WRITE);
        completion.status = !mr ? BAD_LOCAL_KEY : len > receive.len ? TOO_LONG : injected(&panel->fail_receive, request);
        /* The pinned pages of a process that has died still take the bytes. */
        if (completion.status == OK)
            dma_write(mr, receive.address, in_flight, len);
        status = !mr ? NO_SUCH_QP : len > receive.len ? RECEIVE_TOO_SHORT : OK;
    } else {
        completion.len_high = len >> 16;
    }
    complete(queue->cq, completion);
    return status;
}

static enum status send_packet(const struct qp *qp, const struct request *request, struct qp *target) {
    const struct send_entry *entry = &request->entry;
    if (length_of(entry) > MTU || (entry->is_inline ? entry->len > qp->max_inline : entry->len > 2))
        return TOO_LONG;
    if (entry->is_inline)
        memcpy(in_flight, entry->bytes, entry->len);
    for (size_t index = 0, filled = 0; !entry->is_inline && index < entry->len; index++) {
        struct buffer part = entry->gather[index];
        const struct mr *mr = find_mr(qp, part.key, part.address, part.len, 0);
        if (!mr || !dma_read(mr, part.address, in_flight + filled, part.len))
            return BAD_LOCAL_KEY;
        filled += part.len;
    }
    enum status status = deliver(qp, request, target);
    if (status == OK) {
        panel->sends++;
        panel->inline_sends += entry->is_inline;
        panel->gathered_sends += !entry->is_inline && entry->len == 2;
    }
    return status;
}

/* Both keys are checked at each step, so a deregistration stops what is under way. */
static enum status move_bytes(const struct qp *qp, struct request *request, struct qp *target) {
    const struct send_entry *entry = &request->entry;
    const struct buffer local = entry->local, remote = entry->remote;
    bool is_read = entry->operation == RDMA_READ;
    if (options.generation < (is_read ? 1 : 2) || entry->is_inline)
        return UNSUPPORTED;
    if (entry->len != 1 || local.len != remote.len || remote.len > MAX_RDMA_SIZE)
        return TOO_LONG;
    const struct mr *ours = find_mr(qp, local.key, local.address, local.len, is_read ? LOCAL_WRITE : 0);
    const struct mr *theirs = find_mr(target, remote.key, remote.address, remote.len, is_read ? REMOTE_READ : REMOTE_WRITE);
    if (!ours)
        return BAD_LOCAL_KEY;
    if (handle_for(target, qp) == UNKNOWN_HANDLE)
        return UNKNOWN_PEER;
    if (!theirs)
        return BAD_REMOTE_KEY;

    uint32_t rest = remote.len - request->moved, len = rest < RDMA_STEP ? rest : RDMA_STEP, offset = rest - len;
    bool is_alive = is_read
        ? dma_read(theirs, remote.address + offset, in_flight, len) && dma_write(ours, local.address + offset, in_flight, len)
        : dma_read(ours, local.address + offset, in_flight, len) && dma_write(theirs, remote.address + offset, in_flight, len);
    if (!is_alive)
        return NO_SUCH_QP;
    request->moved += len;
    if (request->moved < remote.len)
        return UNFINISHED;

    enum status status = entry->has_immediate ? deliver(qp, request, target) : OK;
    if (status == OK) {
        ++*(is_read ? &panel->reads : &panel->writes);
        *(is_read ? &panel->read_bytes : &panel->written_bytes) += remote.len;
    }
    return status;
}

static enum status execute(struct qp *qp, struct request *request) {
    const struct send_entry *entry = &request->entry;
    if (qp->state == QP_ERROR)
        return FLUSHED;
    struct qp *target;
    enum status status = injected(&panel->fail_request, request);
    if (status == FLUSHED || status == INTERNAL_ERROR)
        qp->state = QP_ERROR;
    if (status != OK || (status = find_target(qp, entry, &target)) != OK)
        return status;
    if (entry->operation > RDMA_WRITE)
        return UNSUPPORTED;

    status = entry->operation == SEND ? send_packet(qp, request, target) : move_bytes(qp, request, target);
    if (status == NOT_READY && (qp->rnr_retries == RETRY_FOR_EVER || request->retries++ < qp->rnr_retries)) {
        request->not_before = microseconds() + RETRY_MICROSECONDS;
        return UNFINISHED;
    }
    panel->not_ready += status == NOT_READY;
    return status;
}

static void fetch_requests(struct qp *qp) {
    struct work_queue *queue = &qp->send;
    struct request **end = &qp->requests;
    for (uint16_t count = waiting_entries(queue); count > 0; count--, queue->consumed++) {
        struct send_entry entry = ((struct send_entry *)queue->ring.bytes)[queue->consumed % queue->depth];
        if (entry.phase != queue->consumed / queue->depth % 2 || !entry.is_meta || entry.is_extended ||
            !entry.is_first || !entry.is_last || !entry.wants_completion)
            misuse("a send entry is malformed");
        while (*end)
            end = &(*end)->next;
        *end = calloc(1, sizeof **end);
        **end = (struct request){entry, UNFINISHED, .is_spared = spares(&entry)};
        panel->muted += panel->is_mute && !(*end)->is_spared;
        if (random() % DETOUR_ODDS == 0)
            (*end)->not_before = microseconds() + DETOUR_MICROSECONDS;
    }
}

/* True if a request could take a step now. */
static bool run_qp(struct qp *qp, uint64_t now) {
    bool is_busy = false, has_passed_one = false;
    fetch_requests(qp);
    for (struct request **link = &qp->requests, *request; (request = *link);) {
        bool may_step = request->not_before <= now && !(panel->is_mute && !request->is_spared);
        bool steps = may_step && random() % 4 != 0;
        is_busy |= may_step;
        if (steps && request->status != UNFINISHED) {
            const struct send_entry *entry = &request->entry;
            complete(qp->send.cq, (struct completion){entry->id, request->status, completion_flags(SEND_QUEUE, entry), qp->number});
            *link = request->next;
            free(request);
            continue;
        }
        if (steps) {
            request->status = execute(qp, request);
            panel->reordered += request->status == OK && has_passed_one;
        }
        has_passed_one |= request->status == UNFINISHED;
        link = &request->next;
    }
    return is_busy;
}

bool run_card(struct card *card) {
    bool is_busy = false;
    uint64_t now = microseconds();
    for (int number = 0; number < card->qp_end; number++)
        if (card->qps[number])
            is_busy |= run_qp(card->qps[number], now);
    for (int handle = 0; handle < card->cq_end; handle++)
        if (card->cqs[handle] && card->cqs[handle]->channel >= 0)
            notify(card->cqs[handle]);
    return is_busy;
}

void drop_requests(struct qp *qp) {
    while (qp->requests) {
        struct request *request = qp->requests;
        qp->requests = request->next;
        free(request);
    }
}
