/* Queue pairs and completion queues. A receiver whose socket is full is not ready. */
#include "card.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { BAD_REMOTE_KEY = 7, NO_SUCH_QUEUE_PAIR = 9, NOT_READY = 10 };

/* This many packets are taken at a time, and reported in reverse. */
enum { SHUFFLE = 3 };

/* What precedes each packet on a socket. */
struct envelope {
    union ibv_gid from;
    uint64_t from_qpn;
};

static struct sockaddr_un place_of(uint32_t qpn, uint32_t qkey) {
    struct sockaddr_un place = {AF_UNIX};
    snprintf(place.sun_path, sizeof place.sun_path, "%s/qp-%x-%x", folder(), qpn, qkey);
    return place;
}

static void complete(struct ibv_cq *base, struct completion completion) {
    struct cq *cq = (struct cq *)base;
    require(cq->count < (size_t)cq->ex.cqe, "a completion queue must not overflow");
    cq->entries[(cq->first + cq->count++) % cq->ex.cqe] = completion;
    if (cq->armed)
        eventfd_write(cq->signal, 1);
}

static void receive(struct qp *qp) {
    struct completion taken[SHUFFLE];
    int count = 0;
    for (; count < SHUFFLE && qp->count; count++, qp->count--, qp->first = (qp->first + 1) % DEPTH) {
        struct envelope envelope;
        struct ibv_sge *piece = &qp->receives[qp->first].piece;
        struct iovec parts[] = {{&envelope, sizeof envelope}, {(void *)piece->addr, piece->length}};
        ssize_t len = readv(qp->socket, parts, 2);
        if (len < 0)
            break;
        taken[count] = (struct completion){
            .wr_id = qp->receives[qp->first].wr_id, .opcode = IBV_WC_RECV, .len = len - sizeof envelope,
            .qpn = qp->ex.qp_base.qp_num, .from_qpn = envelope.from_qpn, .from = envelope.from};
    }
    while (count--)
        complete(qp->ex.qp_base.recv_cq, taken[count]);
}

static int next_poll(struct ibv_cq_ex *base) {
    struct cq *cq = (struct cq *)base;
    pthread_mutex_lock(&lock);
    for (struct qp *qp = cq->qps; qp && !cq->count; qp = qp->next)
        receive(qp);
    bool found = cq->count;
    if (found) {
        cq->current = cq->entries[cq->first];
        cq->first = (cq->first + 1) % base->cqe, cq->count--;
        base->wr_id = cq->current.wr_id, base->status = cq->current.status;
    }
    pthread_mutex_unlock(&lock);
    return found ? 0 : ENOENT;
}

static int start_poll(struct ibv_cq_ex *base, struct ibv_poll_cq_attr *attr) {
    struct cq *cq = (struct cq *)base;
    require(!cq->polling && !attr->comp_mask, "a poll must end before the next starts");
    cq->polling = !next_poll(base);
    return cq->polling ? 0 : ENOENT;
}

static void end_poll(struct ibv_cq_ex *base) {
    require(((struct cq *)base)->polling, "only a poll that has started may end");
    ((struct cq *)base)->polling = false;
}

static struct completion *current(struct ibv_cq_ex *base) { return &((struct cq *)base)->current; }
static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq) { return current(cq)->opcode; }
static uint32_t read_vendor_err(struct ibv_cq_ex *cq) { return current(cq)->vendor_err; }
static uint32_t read_byte_len(struct ibv_cq_ex *cq) { return current(cq)->len; }
static uint32_t read_qp_num(struct ibv_cq_ex *cq) { return current(cq)->qpn; }
static uint32_t read_src_qp(struct ibv_cq_ex *cq) { return current(cq)->from_qpn; }
static uint32_t read_slid(struct ibv_cq_ex *cq) { return handle_number(&current(cq)->from); }
static uint32_t read_nothing(struct ibv_cq_ex *cq) { return 0; }

static int read_sgid(struct efadv_cq *efa, union ibv_gid *gid) {
    struct cq *cq = (struct cq *)((char *)efa - offsetof(struct cq, efa));
    *gid = cq->current.from;
    return handle_number(gid) == 0xffff ? 0 : -ENOENT;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct ibv_comp_channel *channel = malloc(sizeof *channel);
    *channel = (struct ibv_comp_channel){context, epoll_create1(EPOLL_CLOEXEC)};
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    require(!channel->refcnt, "a channel must outlive its completion queues");
    close(channel->fd);
    free(channel);
    return 0;
}

static void watch(struct cq *cq, int fd) {
    struct epoll_event event = {EPOLLIN | EPOLLONESHOT, {.ptr = cq}};
    if (epoll_ctl(cq->ex.channel->fd, EPOLL_CTL_MOD, fd, &event))
        epoll_ctl(cq->ex.channel->fd, EPOLL_CTL_ADD, fd, &event);
}

int req_notify_cq(struct ibv_cq *base, int solicited_only) {
    struct cq *cq = (struct cq *)base;
    require(base->channel, "only a queue with a channel can notify");
    pthread_mutex_lock(&lock);
    cq->armed = true;
    watch(cq, cq->signal);
    for (struct qp *qp = cq->qps; qp; qp = qp->next)
        if (qp->count)
            watch(cq, qp->socket);
    pthread_mutex_unlock(&lock);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **out, void **context) {
    struct epoll_event event;
    if (epoll_wait(channel->fd, &event, 1, 0) < 1) {
        errno = EAGAIN;
        return -1;
    }
    struct cq *cq = event.data.ptr;
    cq->armed = false;
    cq->ex.comp_events_completed++;
    eventfd_read(cq->signal, &(eventfd_t){0});
    *out = (struct ibv_cq *)cq, *context = cq->ex.cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) { cq->comp_events_completed -= count; }

struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
                                  struct efadv_cq_init_attr *efa, uint32_t len) {
    require(attr->wc_flags == IBV_WC_STANDARD_FLAGS && !efa->comp_mask, "a queue takes the standard flags");
    if (has_fault("no-wake") && attr->channel) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    struct cq *cq = calloc(1, sizeof *cq);
    cq->ex = (struct ibv_cq_ex){
        .context = context, .channel = attr->channel, .cq_context = attr->cq_context, .cqe = attr->cqe,
        .start_poll = start_poll, .next_poll = next_poll, .end_poll = end_poll, .read_opcode = read_opcode,
        .read_vendor_err = read_vendor_err, .read_byte_len = read_byte_len, .read_imm_data = read_nothing,
        .read_qp_num = read_qp_num, .read_src_qp = read_src_qp, .read_wc_flags = read_nothing, .read_slid = read_slid};
    cq->efa.wc_read_sgid = efa->wc_flags & EFADV_WC_EX_WITH_SGID ? read_sgid : NULL;
    cq->entries = calloc(attr->cqe, sizeof *cq->entries);
    cq->signal = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (attr->channel)
        attr->channel->refcnt++;
    return &cq->ex;
}

struct efadv_cq *efadv_cq_from_ibv_cq_ex(struct ibv_cq_ex *cq) { return &((struct cq *)cq)->efa; }

int ibv_destroy_cq(struct ibv_cq *base) {
    struct cq *cq = (struct cq *)base;
    require(!cq->qps && !base->comp_events_completed, "a queue must outlive its pairs and its events");
    if (base->channel)
        base->channel->refcnt--;
    close(cq->signal);
    free(cq->entries);
    free(cq);
    return 0;
}

int post_recv(struct ibv_qp *base, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    struct qp *qp = (struct qp *)base;
    pthread_mutex_lock(&lock);
    for (; wr; wr = wr->next) {
        struct ibv_sge *piece = wr->sg_list;
        require(wr->num_sge == 1 && qp->count < DEPTH, "a receive has one piece, and a place in the queue");
        require(owner_of(piece->lkey, piece->addr, piece->length, IBV_ACCESS_LOCAL_WRITE) == getpid(),
                "a receive must be registered");
        size_t place = (qp->first + qp->count++) % DEPTH;
        qp->receives[place].wr_id = wr->wr_id, qp->receives[place].piece = *piece;
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

static uint32_t transmit(struct qp *qp, struct request *request, struct iovec *parts, size_t len) {
    require(len <= MTU, "a packet must fit the MTU");
    struct sockaddr_un to = place_of(request->qpn, request->qkey);
    struct envelope envelope = {own_gid(), qp->ex.qp_base.qp_num};
    parts[0] = (struct iovec){&envelope, sizeof envelope};
    struct msghdr message = {&to, sizeof to, parts, 1 + request->count};
    if (has_fault("mute") || sendmsg(qp->socket, &message, MSG_NOSIGNAL) >= 0)
        return 0;
    return errno == EAGAIN ? NOT_READY : NO_SUCH_QUEUE_PAIR;
}

static uint32_t read_remote(struct request *request, struct iovec *into, size_t len) {
    require(request->count == 1 && len <= LONGEST_READ && !has_fault("old"), "a read must be within the card's means");
    pid_t owner = owner_of(request->remote_key, request->remote_address, len, IBV_ACCESS_REMOTE_READ);
    struct iovec from = {(void *)request->remote_address, len};
    if (!owner || (uint64_t)owner != be64toh(request->gid.global.interface_id))
        return BAD_REMOTE_KEY;
    return process_vm_readv(owner, into, 1, &from, 1, 0) == (ssize_t)len ? 0 : NO_SUCH_QUEUE_PAIR;
}

/* Carries out the request that has been put together, if there is one. */
static int wr_complete(struct ibv_qp_ex *base) {
    struct qp *qp = (struct qp *)base;
    struct request *request = &qp->request;
    if (!qp->has_request)
        return 0;
    require(base->qp_base.state == IBV_QPS_RTS && request->qpn, "a request needs a ready pair, and an address");
    bool reads = request->opcode == IBV_WC_RDMA_READ;
    struct iovec parts[3];
    size_t len = 0;
    for (size_t index = 0; index < request->count; index++) {
        struct ibv_sge *piece = &request->pieces[index];
        pid_t owner = owner_of(piece->lkey, piece->addr, piece->length, reads ? IBV_ACCESS_LOCAL_WRITE : 0);
        require(request->is_inline || owner == getpid(), "a request's memory must be registered");
        parts[1 + index] = (struct iovec){(void *)piece->addr, piece->length};
        len += piece->length;
    }
    uint32_t error = reads ? read_remote(request, &parts[1], len) : transmit(qp, request, parts, len);
    enum ibv_wc_status status = error == NOT_READY ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_REM_INV_RD_REQ_ERR;
    pthread_mutex_lock(&lock);
    complete(base->qp_base.send_cq, (struct completion){request->wr_id, request->opcode, error ? status : IBV_WC_SUCCESS,
                                                        error, len, base->qp_base.qp_num});
    pthread_mutex_unlock(&lock);
    qp->has_request = false;
    return 0;
}

static struct request *request_of(struct ibv_qp_ex *base) { return &((struct qp *)base)->request; }

static void wr_start(struct ibv_qp_ex *base) {
    require(!((struct qp *)base)->has_request, "a batch must be complete before the next starts");
}

static void wr_send(struct ibv_qp_ex *base) {
    wr_complete(base);
    *request_of(base) = (struct request){.wr_id = base->wr_id, .opcode = IBV_WC_SEND};
    ((struct qp *)base)->has_request = true;
}

static void wr_rdma_read(struct ibv_qp_ex *base, uint32_t key, uint64_t address) {
    wr_send(base);
    struct request *request = request_of(base);
    request->opcode = IBV_WC_RDMA_READ, request->remote_key = key, request->remote_address = address;
}

static void wr_set_sge_list(struct ibv_qp_ex *base, size_t count, const struct ibv_sge *pieces) {
    require(count <= 2, "a request has at most two pieces");
    memcpy(request_of(base)->pieces, pieces, count * sizeof *pieces);
    request_of(base)->count = count;
}

static void wr_set_inline_data_list(struct ibv_qp_ex *base, size_t count, const struct ibv_data_buf *parts) {
    struct request *request = request_of(base);
    struct ibv_sge piece = {(uintptr_t)request->inline_data};
    for (size_t index = 0; index < count; piece.length += parts[index++].length) {
        require(piece.length + parts[index].length <= sizeof request->inline_data, "inline data must be short");
        memcpy(request->inline_data + piece.length, parts[index].addr, parts[index].length);
    }
    wr_set_sge_list(base, 1, &piece);
    request->is_inline = true;
}

static void wr_set_ud_addr(struct ibv_qp_ex *base, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey) {
    struct request *request = request_of(base);
    request->gid = ((struct handle *)ah)->gid, request->qpn = qpn, request->qkey = qkey;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct ibv_qp_ex *base = ibv_qp_to_qp_ex(qp);
    for (; wr; wr = wr->next) {
        require(wr->opcode == IBV_WR_SEND, "this call only sends");
        base->wr_id = wr->wr_id;
        wr_send(base);
        wr_set_sge_list(base, wr->num_sge, wr->sg_list);
        wr_set_ud_addr(base, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
        request_of(base)->is_inline = wr->send_flags & IBV_SEND_INLINE;
    }
    return wr_complete(base);
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                  struct efadv_qp_init_attr *efa, uint32_t len) {
    require(attr->qp_type == IBV_QPT_DRIVER && efa->driver_qp_type == EFADV_QP_DRIVER_TYPE_SRD, "a pair must be SRD");
    require(attr->comp_mask == (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) && attr->sq_sig_all &&
                attr->send_ops_flags & IBV_QP_EX_WITH_SEND && attr->pd->context == context,
            "a pair needs a domain, sends, and a completion for each");
    struct qp *qp = calloc(1, sizeof *qp);
    qp->ex = (struct ibv_qp_ex){
        .qp_base = {.context = context, .qp_context = attr->qp_context, .pd = attr->pd, .send_cq = attr->send_cq,
                    .recv_cq = attr->recv_cq, .qp_num = 1 + fabric()->last_qpn++ % 0xfffe, .qp_type = IBV_QPT_DRIVER},
        .wr_start = wr_start, .wr_send = wr_send, .wr_set_sge_list = wr_set_sge_list, .wr_complete = wr_complete,
        .wr_set_inline_data_list = wr_set_inline_data_list, .wr_set_ud_addr = wr_set_ud_addr,
        .wr_rdma_read = attr->send_ops_flags & IBV_QP_EX_WITH_RDMA_READ ? wr_rdma_read : NULL};
    qp->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    setsockopt(qp->socket, SOL_SOCKET, SO_SNDBUF, &(int){4 << 20}, sizeof(int));
    pthread_mutex_lock(&lock);
    struct cq *cq = (struct cq *)attr->recv_cq;
    qp->next = cq->qps, cq->qps = qp;
    pthread_mutex_unlock(&lock);
    return &qp->ex.qp_base;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) { return (struct ibv_qp_ex *)qp; }

int ibv_modify_qp(struct ibv_qp *base, struct ibv_qp_attr *attr, int mask) {
    static const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
        [IBV_QPS_RTR] = IBV_QP_STATE,
        [IBV_QPS_RTS] = IBV_QP_STATE | IBV_QP_SQ_PSN};
    struct qp *qp = (struct qp *)base;
    require(attr->qp_state == base->state + 1 && attr->qp_state <= IBV_QPS_RTS, "a pair's states come in order");
    require((mask & ~IBV_QP_RNR_RETRY) == masks[attr->qp_state], "each state has its attributes");
    require(!(mask & IBV_QP_RNR_RETRY) || (attr->rnr_retry && attr->rnr_retry < 7), "retries must be limited");
    base->state = attr->qp_state;
    if (base->state != IBV_QPS_INIT)
        return 0;
    require(attr->port_num == 1 && !attr->pkey_index && attr->qkey < 1u << 31, "a pair is on port 1, with a plain key");
    struct sockaddr_un place = place_of(base->qp_num, qp->qkey = attr->qkey);
    return bind(qp->socket, (struct sockaddr *)&place, sizeof place) ? errno : 0;
}

int ibv_destroy_qp(struct ibv_qp *base) {
    struct qp *qp = (struct qp *)base, **link = &((struct cq *)base->recv_cq)->qps;
    pthread_mutex_lock(&lock);
    while (*link != qp)
        link = &(*link)->next;
    *link = qp->next;
    pthread_mutex_unlock(&lock);
    struct sockaddr_un place = place_of(base->qp_num, qp->qkey);
    unlink(place.sun_path);
    close(qp->socket);
    free(qp);
    return 0;
}
