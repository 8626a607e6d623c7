/* How a card reaches registered memory. */
#define _GNU_SOURCE
#include <string.h>
#include <sys/uio.h>

#include "host.h"

/* What a registration reads once its addresses lead to other pages. */
enum { STALE_BYTE = 0xdd };

struct mr *find_mr(const struct qp *qp, uint32_t key, uint64_t iova, uint64_t len, unsigned access) {
    if (access & (REMOTE_READ | REMOTE_WRITE))
        key ^= REMOTE_KEY_BIT;
    struct mr *mr = key < MAX_MRS ? qp->owner->card->mrs[key] : NULL;
    if (!mr || mr->pd != qp->pd || (mr->access & access) != access)
        return NULL;
    return iova >= mr->iova && len <= mr->len && iova - mr->iova <= mr->len - len ? mr : NULL;
}

static bool is_stale(const struct mr *mr, uint64_t address, size_t len) {
    bool stale = address < mr->unmapped.end && mr->unmapped.start < address + len;
    panel->stale_accesses += stale;
    return stale;
}

bool dma_read(const struct mr *mr, uint64_t iova, void *into, size_t len) {
    uint64_t address = mr->address + (iova - mr->iova);
    if (mr->gpu)
        memcpy(into, mr->gpu + address, len);
    else if (is_stale(mr, address, len))
        memset(into, STALE_BYTE, len);
    else
        return process_vm_readv(mr->owner->pid, &(struct iovec){into, len}, 1, &(struct iovec){(void *)address, len}, 1, 0) == (ssize_t)len;
    return true;
}

bool dma_write(const struct mr *mr, uint64_t iova, const void *from, size_t len) {
    uint64_t address = mr->address + (iova - mr->iova);
    if (mr->gpu)
        memcpy(mr->gpu + address, from, len);
    else if (!is_stale(mr, address, len))
        return process_vm_writev(mr->owner->pid, &(struct iovec){(void *)from, len}, 1, &(struct iovec){(void *)address, len}, 1, 0) == (ssize_t)len;
    return true;
}
