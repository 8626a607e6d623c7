/* The fake host: its options, and the objects that its kernel and its cards share. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "calls.h"
#include "panel.h"

/* The limits of each card. */
enum {
    MTU = 8928,
    INLINE_SIZE = 32,
    MAX_DOORBELL_BATCH = 16,
    MAX_RDMA_SIZE = 1 << 30,
    MAX_SEND_DEPTH = 4096,
    MAX_RECEIVE_DEPTH = 8192,
    MAX_CQ_DEPTH = 32768,
    MAX_QPS = 1024,
    MAX_CQS = 1024,
    MAX_PDS = 1024,
    MAX_AHS = 8192,
    MAX_MRS = 1 << 16,
};

/* A registration's remote key is its local key with this bit, so that neither works as the other. */
enum { REMOTE_KEY_BIT = 1 << 22 };

enum { SEND_ENTRY_SIZE = 64, RECEIVE_ENTRY_SIZE = 16 };
enum access { LOCAL_WRITE = 1, REMOTE_WRITE = 2, REMOTE_READ = 4 };
enum qp_state { QP_RESET, QP_INIT, QP_READY_TO_RECEIVE, QP_READY_TO_SEND, QP_ERROR = 6 };

struct options {
    int cards;
    /* 0 only sends. 1 also reads, names unknown senders and wakes sleepers. 2 also writes. */
    int generation;
    unsigned seed;
    /* The first card cannot be opened, and gives this errno. */
    int open_error;
    /* Whether the kernel holds programs to RLIMIT_MEMLOCK, as it does all users but root. */
    bool limits_locked_memory;
    bool lacks_dma_buf;
    /* Whether GPU memory can be registered by its address, as with Amazon's own driver. */
    bool has_peer_memory;
    /* Whether a registration has its virtual address, whichever one it asked for. */
    bool ignores_iova;
    /* Whether the first packets from a new address handle come as if from a stranger. */
    bool has_late_handles;
};

/* One open device file. */
struct context {
    struct card *card;
    /* -1 once the last descriptor is closed. Mappings may keep the context after that. */
    int socket;
    pid_t pid;
    struct context *next;
};

/* Each kind of object starts with its owner. */
struct pd {
    struct context *owner;
    int users;
};

struct mr {
    struct context *owner;
    struct pd *pd;
    unsigned access;
    /* What requests call its first byte, and where that is in the owner. */
    uint64_t iova, address, len;
    uint64_t locked_bytes;
    /* Addresses that no longer lead to the pinned pages. */
    struct address_range unmapped;
    /* GPU memory, as the card has mapped it. `address` is then an offset into that. */
    uint8_t *gpu;
    size_t gpu_len;
};

struct ah {
    struct context *owner;
    struct pd *pd;
    uint8_t gid[16];
    int users;
    int packets_until_known;
};

/* Memory that a program and a card both map. */
struct area {
    uint8_t *bytes;
    off_t offset;
};

struct cq {
    struct context *owner;
    struct area ring, doorbell;
    uint32_t depth, entry_size, produced;
    bool names_senders;
    int users;
    /* The completion channel or -1, the word that an event carries, and how many there have been. */
    int channel;
    uint64_t user_handle;
    uint32_t events;
};

struct work_queue {
    struct area ring, doorbell;
    uint32_t depth, consumed;
    struct cq *cq;
};

struct qp {
    struct context *owner;
    struct pd *pd;
    uint16_t number;
    enum qp_state state;
    uint32_t qkey, rnr_retries, max_inline;
    struct work_queue send, receive;
    /* The requests that the card has fetched and not completed, oldest first. */
    struct request *requests;
};

/* An object's number is its place here. A number that falls free is the next to be given out. */
struct card {
    int index, listener, file;
    uint8_t gid[16];
    uint64_t areas;
    struct pd *pds[MAX_PDS];
    struct mr *mrs[MAX_MRS];
    struct ah *ahs[MAX_AHS];
    struct cq *cqs[MAX_CQS];
    struct qp *qps[MAX_QPS];
    /* No table has an object at or past this place. */
    int pd_end, mr_end, ah_end, cq_end, qp_end;
};

extern struct options options;
extern struct panel *panel;
extern struct card cards[MAX_CARDS];

/* main.c: reports what real hardware would not survive, and has the run fail. */
void misuse(const char *what);

/* sysfs.c: makes the sys/ folder of the current one. */
void build_sysfs(void);

/* kernel.c */
int serve_call(struct context *, const struct call *, int passed, struct reply *);
bool is_mapped(const struct context *);
void release_objects(struct context *);

/* dma.c: the memory behind a key, or NULL if the card must refuse the access. */
struct mr *find_mr(const struct qp *, uint32_t key, uint64_t iova, uint64_t len, unsigned access);
/* These fail once the memory's process has died. */
bool dma_read(const struct mr *, uint64_t iova, void *into, size_t len);
bool dma_write(const struct mr *, uint64_t iova, const void *from, size_t len);

/* card.c: takes one step with everything. True if there is work under way. */
bool run_card(struct card *);
void drop_requests(struct qp *);
