/*
 * A simulated EFA card behind the interfaces of libibverbs and libefa, for tests.
 *
 * It is written in C against the real headers, so that it checks the layouts that Weft declares.
 * Each process has a card. The folder in WEFT_STAND_IN_CARD joins them: it holds a datagram socket
 * for each queue pair, and a table of registrations. A process that misuses the card is aborted.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/efadv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

enum { MTU = 8928, DEPTH = 8192, MOST_REGIONS = 1 << 16, MOST_HANDLES = 4096 };

/* Small, so that reads must be split. */
enum { LONGEST_READ = 1 << 20 };

/* A registration, as other processes see it. */
struct region {
    atomic_int owner;
    uint32_t key, access;
    uint64_t start, len;
};

struct fabric {
    atomic_uint last_qpn, last_key;
    struct region regions[MOST_REGIONS];
};

struct handle {
    struct ibv_ah ah;
    union ibv_gid gid;
};

struct completion {
    uint64_t wr_id;
    enum ibv_wc_opcode opcode;
    enum ibv_wc_status status;
    uint32_t vendor_err, len, qpn, from_qpn;
    union ibv_gid from;
};

struct cq {
    struct ibv_cq_ex ex;
    struct efadv_cq efa;
    struct completion *entries, current;
    size_t first, count;
    struct qp *qps;
    int signal;
    bool armed, polling;
};

struct request {
    uint64_t wr_id, remote_address;
    enum ibv_wc_opcode opcode;
    struct ibv_sge pieces[2];
    size_t count;
    char inline_data[64];
    bool is_inline;
    union ibv_gid gid;
    uint32_t qpn, qkey, remote_key;
};

struct qp {
    struct ibv_qp_ex ex;
    struct qp *next;
    int socket;
    uint32_t qkey;
    struct { uint64_t wr_id; struct ibv_sge piece; } receives[DEPTH];
    size_t first, count;
    struct request request;
    bool has_request;
};

#define INTERNAL __attribute__((visibility("hidden")))

/* Guards everything of this process. */
INTERNAL extern pthread_mutex_t lock;

INTERNAL void require(bool holds, const char *rule);
INTERNAL bool has_fault(const char *name);
INTERNAL const char *folder(void);
INTERNAL struct fabric *fabric(void);
INTERNAL union ibv_gid own_gid(void);

/* The number of this process's handle for a card, or 0xffff. */
INTERNAL uint16_t handle_number(const union ibv_gid *gid);

/* The process that has registered the range with that access, or 0. */
INTERNAL pid_t owner_of(uint32_t key, uint64_t start, uint64_t len, uint32_t access);

INTERNAL int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
INTERNAL int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
INTERNAL int req_notify_cq(struct ibv_cq *cq, int solicited_only);
