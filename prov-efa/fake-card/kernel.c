/* The commands of Linux's uverbs and its efa driver, with the checks that those make. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <rdma/efa-abi.h>
#include <rdma/ib_user_verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "host.h"

/* Debian 12's headers are older than this capability. */
enum { CAPS_RDMA_WRITE = 1 << 5 };

/* Key 0 is never given out. */
enum { FIRST_KEY = 1 };

/* Puts a zeroed object in the first free place from `first` on. Returns the place, or -1. */
static int add_object(void **table, int *end, int first, int limit, size_t size, struct context *owner) {
    for (int place = first; place < limit; place++) {
        if (!table[place]) {
            table[place] = calloc(1, size);
            *(struct context **)table[place] = owner;
            *end = place < *end ? *end : place + 1;
            return place;
        }
    }
    return -1;
}

static void *find_object(void **table, int end, uint32_t handle, const struct context *owner) {
    bool is_owned = handle < (uint32_t)end && table[handle] && *(struct context **)table[handle] == owner;
    return is_owned ? table[handle] : NULL;
}

#define ADD(context, kind, first, limit) \
    add_object((void **)context->card->kind##s, &context->card->kind##_end, first, limit, sizeof(struct kind), context)
#define FIND(context, kind, handle) \
    ((struct kind *)find_object((void **)context->card->kind##s, context->card->kind##_end, handle, context))
#define REMOVE(context, kind, handle) (free(context->card->kind##s[handle]), context->card->kind##s[handle] = NULL)

/* Areas are never used twice, so a mapping that outlives its queue disturbs no other. */
static struct area new_area(struct card *card, enum area_kind kind) {
    off_t offset = (card->areas++ * AREA_KINDS + kind) * AREA_SIZE;
    if (ftruncate(card->file, offset + AREA_SIZE))
        abort();
    return (struct area){mmap(NULL, AREA_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, card->file, offset), offset};
}

static void free_area(struct card *card, struct area area) {
    munmap(area.bytes, AREA_SIZE);
    fallocate(card->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, area.offset, AREA_SIZE);
}

static uint64_t whole_pages(uint64_t start, uint64_t len) {
    uint64_t page = getpagesize();
    return (start % page + len + page - 1) / page * page;
}

static uint32_t capabilities(void) {
    uint32_t caps = EFA_QUERY_DEVICE_CAPS_RNR_RETRY;
    if (options.generation >= 1)
        caps |= EFA_QUERY_DEVICE_CAPS_RDMA_READ | EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS | EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID;
    return caps | (options.generation >= 2 ? CAPS_RDMA_WRITE : 0);
}

static int get_context(const struct efa_ibv_alloc_ucontext_cmd *driver_in, struct ib_uverbs_get_context_resp *out,
                       struct efa_ibv_alloc_ucontext_resp *driver_out) {
    /* The library must know both of the limits that follow. */
    if ((*(const uint32_t *)driver_in & 3) != 3)
        return EOPNOTSUPP;
    out->num_comp_vectors = 1;
    *driver_out = (struct efa_ibv_alloc_ucontext_resp){
        .cmds_supp_udata_mask = EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
        .sub_cqs_per_cq = 1,
        .inline_buf_size = INLINE_SIZE,
        .max_llq_size = MAX_SEND_DEPTH * SEND_ENTRY_SIZE,
        .max_tx_batch = MAX_DOORBELL_BATCH,
        .min_sq_wr = 16,
    };
    return 0;
}

static int query_device(struct ib_uverbs_query_device_resp *out, struct efa_ibv_ex_query_device_resp *driver_out) {
    *out = (struct ib_uverbs_query_device_resp){
        .vendor_id = 0x1d0f,
        .vendor_part_id = 0xefa0 + options.generation,
        .max_mr_size = 1ull << 40,
        .page_size_cap = ~0xfffull,
        .max_qp = MAX_QPS,
        .max_qp_wr = MAX_SEND_DEPTH,
        .max_sge = 2,
        .max_sge_rd = 1,
        .max_cq = MAX_CQS,
        .max_cqe = MAX_CQ_DEPTH,
        .max_mr = MAX_MRS,
        .max_pd = MAX_PDS,
        .max_ah = MAX_AHS,
        .max_pkeys = 1,
        .phys_port_cnt = 1,
    };
    *driver_out = (struct efa_ibv_ex_query_device_resp){
        .max_sq_wr = MAX_SEND_DEPTH,
        .max_rq_wr = MAX_RECEIVE_DEPTH,
        .max_sq_sge = 2,
        .max_rq_sge = 1,
        .max_rdma_size = options.generation >= 1 ? MAX_RDMA_SIZE : 0,
        .device_caps = capabilities(),
    };
    return 0;
}

static int query_port(const struct ib_uverbs_query_port *in, struct ib_uverbs_query_port_resp *out) {
    /* Four lanes of 25 Gb/s. */
    *out = (struct ib_uverbs_query_port_resp){
        .state = IBV_PORT_ACTIVE,
        .phys_state = 5,
        .max_msg_sz = MTU,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = 1,
        .pkey_tbl_len = 1,
        .active_width = 2,
        .active_speed = 32,
    };
    return in->port_num == 1 ? 0 : EINVAL;
}

static int alloc_pd(struct context *context, struct ib_uverbs_alloc_pd_resp *out, struct efa_ibv_alloc_pd_resp *driver_out) {
    int handle = ADD(context, pd, 0, MAX_PDS);
    out->pd_handle = driver_out->pdn = handle;
    return handle < 0 ? ENOMEM : 0;
}

static int dealloc_pd(struct context *context, uint32_t handle) {
    struct pd *pd = FIND(context, pd, handle);
    if (!pd || pd->users)
        return pd ? EBUSY : EINVAL;
    REMOVE(context, pd, handle);
    return 0;
}

static uint64_t locked_by(pid_t pid) {
    uint64_t bytes = 0;
    for (struct card *card = cards; card < cards + options.cards; card++)
        for (int key = 0; key < card->mr_end; key++)
            if (card->mrs[key] && card->mrs[key]->owner->pid == pid)
                bytes += card->mrs[key]->locked_bytes;
    return bytes;
}

static int check_access(unsigned access) {
    unsigned offered = LOCAL_WRITE | (options.generation >= 1 ? REMOTE_READ : 0) | (options.generation >= 2 ? REMOTE_WRITE : 0);
    if (access & REMOTE_WRITE && !(access & LOCAL_WRITE))
        return EINVAL;
    return access & ~offered ? EOPNOTSUPP : 0;
}

/*
 * Maps the GPU memory in `fd`, which then lasts as long as the registration. A stand-in GPU's dma-buf
 * is a memfd, and starts at its file position.
 */
static int attach_gpu(struct mr *mr, int fd) {
    struct stat status;
    if (fstat(fd, &status))
        return EBADF;
    mr->address += lseek(fd, 0, SEEK_CUR);
    if (mr->address + mr->len > whole_pages(0, status.st_size))
        return EINVAL;
    mr->gpu_len = status.st_size;
    mr->gpu = mmap(NULL, mr->gpu_len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return mr->gpu == MAP_FAILED ? EINVAL : 0;
}

static int register_mr(struct context *context, const struct call *call, int fd, struct ib_uverbs_reg_mr_resp *out) {
    const struct ib_uverbs_reg_mr *in = (const void *)call->in;
    bool is_dma_buf = call->command == CALL_REGISTER_DMA_BUF;
    struct mr mr = {context, FIND(context, pd, in->pd_handle), in->access_flags & (IBV_ACCESS_OPTIONAL_FIRST - 1),
                    in->hca_va, in->start, in->length};
    if (is_dma_buf && options.lacks_dma_buf)
        return EPROTONOSUPPORT;
    if (!mr.pd || !mr.len || mr.iova % getpagesize() != mr.address % getpagesize())
        return EINVAL;
    int error = check_access(mr.access);
    if (error || (error = atomic_exchange(&panel->fail_registration, 0)))
        return error;
    if (options.ignores_iova && !is_dma_buf)
        mr.iova = in->start;

    if (is_dma_buf) {
        error = attach_gpu(&mr, fd);
    } else if (!call->pin_error) {
        mr.locked_bytes = whole_pages(mr.address, mr.len);
        if (options.limits_locked_memory && !call->locked_memory_limit)
            error = EPERM;
        else if (options.limits_locked_memory && locked_by(context->pid) + mr.locked_bytes > call->locked_memory_limit)
            error = ENOMEM;
    } else if (options.has_peer_memory && fd >= 0) {
        mr.address = call->gpu_offset;
        error = attach_gpu(&mr, fd);
    } else {
        error = call->pin_error;
    }
    if (error)
        return error;

    int key = ADD(context, mr, FIRST_KEY, MAX_MRS);
    if (key < 0) {
        if (mr.gpu)
            munmap(mr.gpu, mr.gpu_len);
        return ENOMEM;
    }
    *context->card->mrs[key] = mr;
    mr.pd->users++;
    panel->registrations++;
    panel->readable += !!(mr.access & REMOTE_READ);
    panel->dma_buf_registrations += is_dma_buf;
    *out = (struct ib_uverbs_reg_mr_resp){.mr_handle = key, .lkey = key, .rkey = key | REMOTE_KEY_BIT};
    return 0;
}

static int deregister_mr(struct context *context, uint32_t key) {
    struct mr *mr = FIND(context, mr, key);
    if (!mr)
        return EINVAL;
    if (mr->gpu)
        munmap(mr->gpu, mr->gpu_len);
    mr->pd->users--;
    panel->deregistrations++;
    panel->readable -= !!(mr->access & REMOTE_READ);
    REMOVE(context, mr, key);
    return 0;
}

static int note_unmapped(pid_t pid, struct address_range gone) {
    for (struct card *card = cards; card < cards + options.cards; card++) {
        for (int key = 0; key < card->mr_end; key++) {
            struct mr *mr = card->mrs[key];
            if (!mr || mr->gpu || mr->owner->pid != pid || gone.end <= mr->address || mr->address + mr->len <= gone.start)
                continue;
            if (!mr->unmapped.end || gone.start < mr->unmapped.start)
                mr->unmapped.start = gone.start;
            if (gone.end > mr->unmapped.end)
                mr->unmapped.end = gone.end;
        }
    }
    return 0;
}

/* A protection domain has one number for each destination, however many handles are made. */
static int create_ah(struct context *context, const struct ib_uverbs_create_ah *in, struct ib_uverbs_create_ah_resp *out,
                     struct efa_ibv_create_ah_resp *driver_out) {
    struct card *card = context->card;
    struct pd *pd = FIND(context, pd, in->pd_handle);
    if (!pd || !in->attr.is_global || in->attr.port_num != 1)
        return EINVAL;
    int number = 0;
    while (number < card->ah_end &&
           !(card->ahs[number] && card->ahs[number]->pd == pd && !memcmp(card->ahs[number]->gid, in->attr.grh.dgid, 16)))
        number++;
    if (number == card->ah_end) {
        if ((number = ADD(context, ah, 0, MAX_AHS)) < 0)
            return ENOMEM;
        card->ahs[number]->pd = pd;
        card->ahs[number]->packets_until_known = options.has_late_handles ? 8 : 0;
        memcpy(card->ahs[number]->gid, in->attr.grh.dgid, 16);
    }
    card->ahs[number]->users++;
    pd->users++;
    out->ah_handle = driver_out->efa_address_handle = number;
    return 0;
}

static int destroy_ah(struct context *context, uint32_t number) {
    struct ah *ah = FIND(context, ah, number);
    if (!ah)
        return EINVAL;
    ah->pd->users--;
    if (--ah->users == 0)
        REMOVE(context, ah, number);
    return 0;
}

static int create_cq(struct context *context, const struct ib_uverbs_ex_create_cq *in, const struct efa_ibv_create_cq *driver_in,
                     int channel, struct ib_uverbs_create_cq_resp *out, struct efa_ibv_create_cq_resp *driver_out) {
    bool names_senders = driver_in->flags & EFA_CREATE_CQ_WITH_SGID;
    if (in->cqe < 1 || in->cqe > MAX_CQ_DEPTH || driver_in->comp_mask || driver_in->num_sub_cqs != 1)
        return EINVAL;
    if (driver_in->cq_entry_size != 32 && (names_senders || driver_in->cq_entry_size != 16))
        return EINVAL;
    int handle = ADD(context, cq, 0, MAX_CQS);
    if (handle < 0)
        return ENOMEM;
    struct cq *cq = context->card->cqs[handle];
    *cq = (struct cq){
        .owner = context,
        .ring = new_area(context->card, CQ_RING),
        .doorbell = new_area(context->card, CQ_DOORBELL),
        .depth = in->cqe,
        .entry_size = driver_in->cq_entry_size,
        .names_senders = names_senders,
        .channel = channel < 0 ? -1 : dup(channel),
        .user_handle = in->user_handle,
    };
    *out = (struct ib_uverbs_create_cq_resp){handle, cq->depth};
    *driver_out = (struct efa_ibv_create_cq_resp){
        .comp_mask = driver_in->flags & EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL ? EFA_CREATE_CQ_RESP_DB_OFF : 0,
        .q_mmap_key = cq->ring.offset,
        .q_mmap_size = whole_pages(0, cq->depth * cq->entry_size),
        .cq_idx = handle,
        .db_mmap_key = cq->doorbell.offset,
    };
    return 0;
}

static int destroy_cq(struct context *context, uint32_t handle, struct ib_uverbs_destroy_cq_resp *out) {
    struct cq *cq = FIND(context, cq, handle);
    if (!cq || cq->users)
        return cq ? EBUSY : EINVAL;
    if (cq->channel >= 0) {
        /* An event that was not read is taken back. The library waits until the others are acknowledged. */
        uint64_t event;
        bool is_unread = poll(&(struct pollfd){cq->channel, POLLIN}, 1, 0) == 1 && read(cq->channel, &event, sizeof event) > 0;
        out->comp_events_reported = cq->events - is_unread;
        close(cq->channel);
    }
    free_area(context->card, cq->ring);
    free_area(context->card, cq->doorbell);
    REMOVE(context, cq, handle);
    return 0;
}

static int create_qp(struct context *context, const struct ib_uverbs_ex_create_qp *in, const struct efa_ibv_create_qp *driver_in,
                     struct ib_uverbs_create_qp_resp *out, struct efa_ibv_create_qp_resp *driver_out) {
    struct card *card = context->card;
    struct pd *pd = FIND(context, pd, in->pd_handle);
    struct cq *send_cq = FIND(context, cq, in->send_cq_handle), *receive_cq = FIND(context, cq, in->recv_cq_handle);
    if (!pd || !send_cq || !receive_cq || driver_in->comp_mask || in->max_send_wr > MAX_SEND_DEPTH ||
        in->max_recv_wr > MAX_RECEIVE_DEPTH || in->max_send_sge > 2 || in->max_recv_sge > 1 || in->max_inline_data > INLINE_SIZE)
        return EINVAL;
    if (in->qp_type != IBV_QPT_DRIVER || driver_in->driver_qp_type != EFA_QP_DRIVER_TYPE_SRD)
        return EOPNOTSUPP;
    int number = ADD(context, qp, 0, MAX_QPS);
    if (number < 0)
        return ENOMEM;
    struct qp *qp = card->qps[number];
    *qp = (struct qp){.owner = context, .pd = pd, .number = number, .rnr_retries = 7, .max_inline = in->max_inline_data};
    qp->send = (struct work_queue){new_area(card, SEND_RING), new_area(card, SEND_DOORBELL),
                                   driver_in->sq_ring_size / SEND_ENTRY_SIZE, .cq = send_cq};
    qp->receive = (struct work_queue){new_area(card, RECEIVE_RING), new_area(card, RECEIVE_DOORBELL),
                                      driver_in->rq_ring_size / RECEIVE_ENTRY_SIZE, .cq = receive_cq};
    pd->users++;
    send_cq->users++;
    receive_cq->users++;
    panel->queue_pairs[card->index]++;

    *out = (struct ib_uverbs_create_qp_resp){number, number, in->max_send_wr, in->max_recv_wr,
                                             in->max_send_sge, in->max_recv_sge, in->max_inline_data};
    *driver_out = (struct efa_ibv_create_qp_resp){
        .rq_mmap_key = qp->receive.ring.offset,
        .rq_mmap_size = whole_pages(0, driver_in->rq_ring_size),
        .rq_db_mmap_key = qp->receive.doorbell.offset,
        .sq_db_mmap_key = qp->send.doorbell.offset,
        .llq_desc_mmap_key = qp->send.ring.offset,
    };
    return 0;
}

static int modify_qp(struct context *context, const struct ib_uverbs_modify_qp *in) {
    /* What each step towards sending must set, and may. */
    static const struct { uint32_t required, optional; } steps[] = {
        [QP_INIT] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0},
        [QP_READY_TO_RECEIVE] = {0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
        [QP_READY_TO_SEND] = {IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY | IBV_QP_RNR_RETRY},
    };
    struct qp *qp = FIND(context, qp, in->qp_handle);
    if (!qp || !(in->attr_mask & IBV_QP_STATE) || in->qp_state != qp->state + 1 || in->qp_state > QP_READY_TO_SEND)
        return EINVAL;
    uint32_t required = IBV_QP_STATE | steps[in->qp_state].required;
    if ((in->attr_mask & ~steps[in->qp_state].optional) != required)
        return EINVAL;
    if ((in->attr_mask & IBV_QP_PORT && in->port_num != 1) || (in->attr_mask & IBV_QP_PKEY_INDEX && in->pkey_index))
        return EOPNOTSUPP;
    /* Keys with the top bit are for privileged users. */
    if (in->attr_mask & IBV_QP_QKEY && in->qkey >> 31)
        return EPERM;
    if (in->attr_mask & IBV_QP_QKEY)
        qp->qkey = in->qkey;
    if (in->attr_mask & IBV_QP_RNR_RETRY)
        qp->rnr_retries = in->rnr_retry;
    qp->state = in->qp_state;
    return 0;
}

static int destroy_qp(struct context *context, uint32_t number) {
    struct qp *qp = FIND(context, qp, number);
    if (!qp)
        return EINVAL;
    drop_requests(qp);
    struct work_queue *queues[] = {&qp->send, &qp->receive};
    for (int index = 0; index < 2; index++) {
        free_area(context->card, queues[index]->ring);
        free_area(context->card, queues[index]->doorbell);
        queues[index]->cq->users--;
    }
    qp->pd->users--;
    panel->queue_pairs[context->card->index]--;
    REMOVE(context, qp, number);
    return 0;
}

/* Programs ignore these errors, and then leak the object. */
static int destroyed(int error) {
    if (error)
        misuse(error == EBUSY ? "an object was destroyed before those that use it" : "an object was destroyed twice");
    return error;
}

int serve_call(struct context *context, const struct call *call, int passed, struct reply *reply) {
    bool is_extended = call->command & IB_USER_VERBS_CMD_FLAG_EXTENDED;
    const void *in = call->in, *driver_in = call->driver_in;
    void *out = reply->out, *driver_out = reply->driver_out;
    /* A plain command that has an answer starts with the answer's address. An extended one does not. */
    const void *arguments = call->in + (is_extended || !call->out_len ? 0 : sizeof(uint64_t));
    uint32_t handle = *(const uint32_t *)arguments;

    switch (call->command & ~IB_USER_VERBS_CMD_FLAG_EXTENDED) {
    case CALL_OPEN:
        usleep(atomic_exchange(&panel->open_delay, 0));
        return context->card->index == 0 ? options.open_error : 0;
    case CALL_UNMAPPED:
        return note_unmapped(context->pid, *(const struct address_range *)in);
    case IB_USER_VERBS_CMD_GET_CONTEXT:
        return get_context(driver_in, out, driver_out);
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
        ((struct ib_uverbs_ex_query_device_resp *)out)->response_length = call->out_len;
        return query_device(out, driver_out);
    case IB_USER_VERBS_CMD_QUERY_PORT:
        return query_port(in, out);
    case IB_USER_VERBS_CMD_ALLOC_PD:
        return alloc_pd(context, out, driver_out);
    case IB_USER_VERBS_CMD_DEALLOC_PD:
        return destroyed(dealloc_pd(context, handle));
    case IB_USER_VERBS_CMD_REG_MR:
    case CALL_REGISTER_DMA_BUF:
        return register_mr(context, call, passed, out);
    case IB_USER_VERBS_CMD_DEREG_MR:
        return destroyed(deregister_mr(context, handle));
    case IB_USER_VERBS_CMD_CREATE_AH:
        return create_ah(context, in, out, driver_out);
    case IB_USER_VERBS_CMD_DESTROY_AH:
        return destroyed(destroy_ah(context, handle));
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
        return 0;
    case IB_USER_VERBS_CMD_CREATE_CQ:
        ((struct ib_uverbs_ex_create_cq_resp *)out)->response_length = call->out_len;
        return create_cq(context, arguments, driver_in, passed, out, driver_out);
    case IB_USER_VERBS_CMD_DESTROY_CQ:
        return destroyed(destroy_cq(context, handle, out));
    case IB_USER_VERBS_CMD_CREATE_QP:
        ((struct ib_uverbs_ex_create_qp_resp *)out)->response_length = call->out_len;
        return create_qp(context, arguments, driver_in, out, driver_out);
    case IB_USER_VERBS_CMD_MODIFY_QP:
        return modify_qp(context, in);
    case IB_USER_VERBS_CMD_DESTROY_QP:
        return destroyed(destroy_qp(context, handle));
    default:
        return EOPNOTSUPP;
    }
}

static bool is_area_mapped(const struct card *card, struct area area) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = area.offset, .l_len = 1};
    return fcntl(card->file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* Whether any process still maps a queue of the context. */
bool is_mapped(const struct context *context) {
    const struct card *card = context->card;
    bool mapped = false;
    for (int handle = 0; handle < card->cq_end; handle++) {
        const struct cq *cq = FIND(context, cq, handle);
        mapped |= cq && (is_area_mapped(card, cq->ring) || is_area_mapped(card, cq->doorbell));
    }
    for (int number = 0; number < card->qp_end; number++) {
        const struct qp *qp = FIND(context, qp, number);
        mapped |= qp && (is_area_mapped(card, qp->send.ring) || is_area_mapped(card, qp->send.doorbell) ||
                         is_area_mapped(card, qp->receive.ring) || is_area_mapped(card, qp->receive.doorbell));
    }
    return mapped;
}

void release_objects(struct context *context) {
    const struct card *card = context->card;
    for (int number = 0; number < card->qp_end; number++)
        destroy_qp(context, number);
    for (int handle = 0; handle < card->cq_end; handle++)
        destroy_cq(context, handle, &(struct ib_uverbs_destroy_cq_resp){0});
    for (int key = 0; key < card->mr_end; key++)
        deregister_mr(context, key);
    for (int number = 0; number < card->ah_end; number++)
        while (destroy_ah(context, number) == 0)
            continue;
    for (int handle = 0; handle < card->pd_end; handle++)
        dealloc_pd(context, handle);
}
