/* The card itself, its registrations and its address handles. */
#include "card.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>

#undef ibv_query_port
#undef ibv_reg_mr

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct ibv_device device = {.name = "efa_0", .dev_name = "uverbs0", .node_type = IBV_NODE_UNSPECIFIED};
static struct { union ibv_gid gid; int users; } handles[MOST_HANDLES];
static struct fabric *shared;

struct domain {
    struct ibv_pd pd;
    atomic_int users;
};

void require(bool holds, const char *rule) {
    if (!holds) {
        fprintf(stderr, "stand-in EFA card: %s\n", rule);
        abort();
    }
}

bool has_fault(const char *name) {
    const char *faults = getenv("WEFT_STAND_IN_CARD_FAULTS");
    return faults && strstr(faults, name);
}

const char *folder(void) {
    const char *path = getenv("WEFT_STAND_IN_CARD");
    require(path, "WEFT_STAND_IN_CARD must name its folder");
    return path;
}

static void join_fabric(void) {
    char path[IBV_SYSFS_PATH_MAX];
    snprintf(path, sizeof path, "%s/fabric", folder());
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    require(file >= 0 && !ftruncate(file, sizeof *shared), "its folder must be writable");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(shared != MAP_FAILED, "its table must be mappable");
    close(file);
    snprintf(device.ibdev_path, sizeof device.ibdev_path, "%s/sys/efa_0", folder());
    /* Remote reads are cross-process copies. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
}

struct fabric *fabric(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, join_fabric);
    return shared;
}

union ibv_gid own_gid(void) {
    union ibv_gid gid = {.raw = {0xfe, 0x80}};
    gid.global.interface_id = htobe64(getpid());
    return gid;
}

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = calloc(2, sizeof *list);
    fabric();
    list[0] = &device;
    if (count)
        *count = 1;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

const char *ibv_get_device_name(struct ibv_device *named) { return named->name; }

struct ibv_context *ibv_open_device(struct ibv_device *opened) {
    struct ibv_context *context = calloc(1, sizeof *context);
    context->device = opened;
    context->cmd_fd = context->async_fd = -1;
    context->ops.post_recv = post_recv;
    context->ops.post_send = post_send;
    context->ops.req_notify_cq = req_notify_cq;
    return context;
}

int ibv_close_device(struct ibv_context *context) {
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){
        .vendor_id = 0x1d0f, .vendor_part_id = 0xefa1, .max_mr_size = 1ull << 40, .max_qp = 1 << 16,
        .max_qp_wr = DEPTH, .max_sge = 2, .max_sge_rd = 1, .max_cq = 512, .max_cqe = 1 << 20,
        .max_mr = MOST_REGIONS, .max_pd = 256, .max_ah = MOST_HANDLES, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old) {
    struct ibv_port_attr attr = {
        .state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096, .gid_tbl_len = 1,
        .max_msg_sz = MTU, .active_width = 2, .active_speed = 32};
    memcpy(old, &attr, offsetof(struct ibv_port_attr, link_layer));
    return port == 1 ? 0 : EINVAL;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    *gid = own_gid();
    return port == 1 && index == 0 ? 0 : EINVAL;
}

int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *out, uint32_t len) {
    struct efadv_device_attr attr = {
        .max_sq_wr = 512, .max_rq_wr = DEPTH, .max_sq_sge = 2, .max_rq_sge = 1, .inline_buf_size = 32,
        .device_caps = EFADV_DEVICE_ATTR_CAPS_RNR_RETRY, .max_rdma_size = LONGEST_READ};
    if (!has_fault("old"))
        attr.device_caps |= EFADV_DEVICE_ATTR_CAPS_RDMA_READ | EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID;
    memset(out, 0, len);
    memcpy(out, &attr, len < sizeof attr ? len : sizeof attr);
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct domain *domain = calloc(1, sizeof *domain);
    domain->pd.context = context;
    return &domain->pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    if (((struct domain *)pd)->users)
        return EBUSY;
    free(pd);
    return 0;
}

static bool is_mapped(void *start) {
    char byte;
    struct iovec local = {&byte, 1}, remote = {start, 1};
    return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    /* This refuses GPU memory too, as a card without peer-to-peer access does. */
    if (len && !is_mapped(start))
        return NULL;
    for (int tries = 0; tries < MOST_REGIONS; tries++) {
        uint32_t key = ++fabric()->last_key;
        struct region *region = &fabric()->regions[key % MOST_REGIONS];
        if (!atomic_compare_exchange_strong(&region->owner, &(int){0}, getpid()))
            continue;
        region->key = key, region->access = access, region->start = (uintptr_t)start, region->len = len;
        struct ibv_mr *mr = malloc(sizeof *mr);
        *mr = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = start, .length = len, .lkey = key, .rkey = key};
        ((struct domain *)pd)->users++;
        return mr;
    }
    errno = ENOMEM;
    return NULL;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access) {
    return ibv_reg_mr(pd, start, len, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    fabric()->regions[mr->lkey % MOST_REGIONS].owner = 0;
    ((struct domain *)mr->pd)->users--;
    free(mr);
    return 0;
}

pid_t owner_of(uint32_t key, uint64_t start, uint64_t len, uint32_t access) {
    struct region *region = &fabric()->regions[key % MOST_REGIONS];
    bool covers = start >= region->start && len <= region->len && start - region->start <= region->len - len;
    return region->key == key && covers && (region->access & access) == access ? region->owner : 0;
}

uint16_t handle_number(const union ibv_gid *gid) {
    for (int number = 0; number < MOST_HANDLES; number++)
        if (handles[number].users && !memcmp(&handles[number].gid, gid, sizeof *gid))
            return number;
    return 0xffff;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
    require(attr->is_global && attr->port_num == 1, "a handle must be global, on port 1");
    pthread_mutex_lock(&lock);
    int number = handle_number(&attr->grh.dgid);
    if (number == 0xffff)
        for (number = 0; handles[number].users; number++)
            require(number + 1 < MOST_HANDLES, "there are too many handles");
    handles[number].gid = attr->grh.dgid;
    handles[number].users++;
    pthread_mutex_unlock(&lock);
    struct handle *handle = malloc(sizeof *handle);
    *handle = (struct handle){{.context = pd->context, .pd = pd, .handle = number}, attr->grh.dgid};
    ((struct domain *)pd)->users++;
    return &handle->ah;
}

int efadv_query_ah(struct ibv_ah *ah, struct efadv_ah_attr *attr, uint32_t len) {
    require(len >= sizeof *attr, "a handle's attributes must have room");
    *attr = (struct efadv_ah_attr){.ahn = ah->handle};
    return 0;
}

int ibv_destroy_ah(struct ibv_ah *ah) {
    pthread_mutex_lock(&lock);
    handles[ah->handle].users--;
    pthread_mutex_unlock(&lock);
    ((struct domain *)ah->pd)->users--;
    free(ah);
    return 0;
}

int ibv_fork_init(void) { return 0; }

enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

const char *ibv_wc_status_str(enum ibv_wc_status status) { return status ? "failure" : "success"; }
