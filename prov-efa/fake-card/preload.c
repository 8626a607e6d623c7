/*
 * The system calls by which libibverbs reaches the kernel, turned towards the fake one.
 *
 * It offers what Linux 5.12 does: every command through the INVOKE_WRITE ioctl, and the method that
 * registers a dma-buf. libibverbs falls back to those by itself.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

#include "calls.h"
#include "doorbells.h"

static const char DEVICE_PREFIX[] = "/dev/infiniband/uverbs";

/* Threads share a device, so each call waits for its reply under this. */
static pthread_mutex_t call_lock = PTHREAD_MUTEX_INITIALIZER;

/* A device on which this process has registered memory, or -1. */
static _Atomic int registering_device = -1;

static char root[64];

static void after_fork(void) {
    call_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    registering_device = -1;
}

__attribute__((constructor)) static void start(void) {
    const char *value = getenv(ROOT_VARIABLE);
    snprintf(root, sizeof root, "%s", value ? value : "");
    pthread_atfork(NULL, NULL, after_fork);
}

static int fail_with(int error) {
    errno = error;
    return -1;
}

/* Makes a call, with the descriptor `passed` unless that is -1. Returns an errno, or 0. */
static int call_kernel(int device, struct call *call, int passed, struct reply *reply) {
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){call, sizeof *call}, .msg_iovlen = 1};
    if (passed >= 0) {
        control.header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), &passed, sizeof passed);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    call->locked_memory_limit = limit.rlim_cur;

    pthread_mutex_lock(&call_lock);
    bool answered = TEMP_FAILURE_RETRY(sendmsg(device, &message, MSG_NOSIGNAL)) > 0 &&
                    TEMP_FAILURE_RETRY(recv(device, reply, sizeof *reply, 0)) > 0;
    int error = answered ? reply->error : errno == EBADF ? EBADF : EIO;
    pthread_mutex_unlock(&call_lock);
    return error;
}

/* The number N of /dev/infiniband/uverbsN, or -1 for any other path. */
static int card_at(const char *path) {
    size_t len = strlen(DEVICE_PREFIX);
    return strncmp(path, DEVICE_PREFIX, len) == 0 ? atoi(path + len) : -1;
}

/* The card that a descriptor is open on, or -1. */
static int card_of(int fd) {
    struct sockaddr_un peer = {0};
    int saved = errno;
    bool is_socket = fd >= 0 && getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0;
    errno = saved;
    if (!is_socket || peer.sun_family != AF_UNIX || strncmp(peer.sun_path, root, strlen(root)) != 0)
        return -1;
    return card_at(peer.sun_path + strlen(root));
}

static int open_device(int card) {
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s%s%d" SOCKET_SUFFIX, root, DEVICE_PREFIX, card);
    int device = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (device < 0)
        return -1;
    int error = TEMP_FAILURE_RETRY(connect(device, (struct sockaddr *)&address, sizeof address))
                    ? errno
                    : call_kernel(device, &(struct call){CALL_OPEN}, -1, &(struct reply){0});
    if (!error)
        return device;
    close(device);
    return fail_with(error);
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return card_at(path) >= 0 ? open_device(card_at(path)) : openat(AT_FDCWD, path, flags, mode);
}

int __open_2(const char *path, int flags) { return open(path, flags, 0); }
int open64(const char *, int, ...) __attribute__((alias("open")));
int __open64_2(const char *, int) __attribute__((alias("__open_2")));

static void as_device(int card, struct stat *status) {
    status->st_mode = S_IFCHR | 0666;
    status->st_rdev = makedev(DEVICE_MAJOR, FIRST_DEVICE_MINOR + card);
}

int stat(const char *path, struct stat *status) {
    if (card_at(path) < 0)
        return fstatat(AT_FDCWD, path, status, 0);
    char file[128];
    snprintf(file, sizeof file, "%s%s", root, path);
    if (fstatat(AT_FDCWD, file, status, 0))
        return -1;
    as_device(card_at(path), status);
    return 0;
}

int fstat(int fd, struct stat *status) {
    if (syscall(SYS_fstat, fd, status))
        return -1;
    if (S_ISSOCK(status->st_mode) && card_of(fd) >= 0)
        as_device(card_of(fd), status);
    return 0;
}

/* The other names of those two. conda-forge builds against a C library from before 2.33. */
int stat64(const char *path, struct stat64 *status) { return stat(path, (struct stat *)status); }
int fstat64(int fd, struct stat64 *status) { return fstat(fd, (struct stat *)status); }
int __xstat(int version, const char *path, struct stat *status) { return stat(path, status); }
int __xstat64(int version, const char *path, struct stat *status) { return stat(path, status); }
int __fxstat(int version, int fd, struct stat *status) { return fstat(fd, status); }
int __fxstat64(int version, int fd, struct stat *status) { return fstat(fd, status); }

/* Where the host has RDMA netlink, libibverbs would list the host's own devices by it. */
int socket(int domain, int type, int protocol) {
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
        return fail_with(EPROTONOSUPPORT);
    return syscall(SYS_socket, domain, type, protocol);
}

/* A registration keeps the old pages, so the kernel must know when the addresses lose them. */
static void report_unmapped(void *start, size_t len) {
    int device = registering_device;
    if (card_of(device) >= 0) {
        struct call call = {CALL_UNMAPPED};
        memcpy(call.in, &(struct address_range){(uintptr_t)start, (uintptr_t)start + len}, sizeof(struct address_range));
        call_kernel(device, &call, -1, &(struct reply){0});
    }
}

int munmap(void *start, size_t len) {
    forget_doorbell(start);
    report_unmapped(start, len);
    return syscall(SYS_munmap, start, len);
}

/*
 * A mapping keeps a device open, in a forked child too. The lock lasts as long as any copy of the
 * mapping does, and so shows that to the kernel.
 */
static void *map_device(int card, void *start, size_t len, int protection, int flags, off_t offset) {
    char path[128];
    snprintf(path, sizeof path, "%s%s%d", root, DEVICE_PREFIX, card);
    int file = openat(AT_FDCWD, path, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return MAP_FAILED;
    fcntl(file, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = offset, .l_len = 1});
    void *mapped = (void *)syscall(SYS_mmap, start, len, protection, flags, file, offset);
    close(file);
    if (mapped != MAP_FAILED)
        watch_doorbell(mapped, offset / AREA_SIZE % AREA_KINDS);
    return mapped;
}

void *mmap(void *start, size_t len, int protection, int flags, int fd, off_t offset) {
    if (card_of(fd) >= 0)
        return map_device(card_of(fd), start, len, protection, flags, offset);
    if (flags & MAP_FIXED)
        report_unmapped(start, len);
    return (void *)syscall(SYS_mmap, start, len, protection, flags, fd, offset);
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

static struct ib_uverbs_attr *attribute(struct ib_uverbs_ioctl_hdr *header, uint16_t id) {
    for (int index = 0; index < header->num_attrs; index++)
        if (header->attrs[index].attr_id == id)
            return &header->attrs[index];
    return NULL;
}

/* Up to eight bytes stand in the attribute itself. */
static void read_input(const struct ib_uverbs_attr *input, void *into, size_t room) {
    if (input)
        memcpy(into, input->len <= 8 ? &input->data : (void *)input->data, input->len < room ? input->len : room);
}

static void write_output(struct ib_uverbs_attr *output, const void *from, size_t len) {
    if (output) {
        memcpy((void *)output->data, from, output->len < len ? output->len : len);
        output->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    }
}

static uint64_t number(struct ib_uverbs_ioctl_hdr *header, uint16_t id) {
    struct ib_uverbs_attr *found = attribute(header, id);
    return found ? found->data : 0;
}

/* The pages of a stand-in GPU, as Amazon's driver gets them from NVIDIA's. -1 if they are none. */
static int gpu_pages(uintptr_t start, uintptr_t end) {
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!cuda)
        return -1;
    int (*export)(int *, uintptr_t, size_t, int, uint64_t) = dlsym(cuda, "cuMemGetHandleForAddressRange");
    int fd = -1;
    if (!export || export(&fd, start, end - start, 1, 0) != 0)
        fd = -1;
    dlclose(cuda);
    return fd;
}

/*
 * Faulting in each endpoint's packet buffers would take much of a test's time. So of a long range
 * that has no hole, one page in each MiB and the last stand for all.
 */
static bool populate(uintptr_t start, uintptr_t end, int advice) {
    enum { STRIDE = 1 << 20, LONG_RANGE = 8 * STRIDE };
    size_t page = getpagesize();
    if (end - start <= LONG_RANGE)
        return madvise((void *)start, end - start, advice) == 0;
    bool succeeds = end > start && msync((void *)start, end - start, MS_ASYNC) == 0;
    for (uintptr_t at = start; succeeds && at < end; at += STRIDE)
        succeeds = madvise((void *)at, page, advice) == 0;
    return succeeds && madvise((void *)(end - page), page, advice) == 0;
}

/* Faults the pages in as pinning does. Returns a descriptor if they turn out to be a GPU's. */
static int pin_pages(struct call *call) {
    const struct ib_uverbs_reg_mr *request = (void *)call->in;
    uintptr_t page = getpagesize(), start = request->start / page * page;
    uintptr_t end = (request->start + request->length + page - 1) / page * page;
    bool is_written = request->access_flags & 3;
    if (populate(start, end, is_written ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
        return -1;
    call->pin_error = EFAULT;
    call->gpu_offset = request->start - start;
    return gpu_pages(start, end);
}

static int invoke_write(int device, struct ib_uverbs_ioctl_hdr *header) {
    struct ib_uverbs_attr *in = attribute(header, UVERBS_ATTR_CORE_IN), *out = attribute(header, UVERBS_ATTR_CORE_OUT);
    struct ib_uverbs_attr *driver_out = attribute(header, UVERBS_ATTR_UHW_OUT);
    /* This is how libibverbs probes for the method. */
    if (!in)
        return ENOSPC;
    struct call call = {number(header, UVERBS_ATTR_WRITE_CMD), out ? out->len : 0, driver_out ? driver_out->len : 0};
    read_input(in, call.in, sizeof call.in);
    read_input(attribute(header, UVERBS_ATTR_UHW_IN), call.driver_in, sizeof call.driver_in);

    int passed = -1, owned = -1, returned = -1;
    switch (call.command) {
    case IB_USER_VERBS_CMD_GET_CONTEXT:
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
        /* An event is one 64-bit word, and a completion queue has one outstanding at most. */
        if ((returned = eventfd(0, EFD_CLOEXEC)) < 0)
            return errno;
        break;
    case IB_USER_VERBS_CMD_CREATE_CQ:
        passed = ((struct ib_uverbs_create_cq *)call.in)->comp_channel;
        break;
    case IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_CMD_CREATE_CQ:
        passed = ((struct ib_uverbs_ex_create_cq *)call.in)->comp_channel;
        break;
    case IB_USER_VERBS_CMD_REG_MR:
        passed = owned = pin_pages(&call);
        registering_device = device;
        break;
    }

    struct reply reply;
    int error = call_kernel(device, &call, passed, &reply);
    if (owned >= 0)
        close(owned);
    if (error && returned >= 0)
        close(returned);
    if (error)
        return error;
    /* Both answers that bring a descriptor start with it. */
    if (returned >= 0)
        memcpy(reply.out, &returned, sizeof returned);
    write_output(out, reply.out, sizeof reply.out);
    write_output(driver_out, reply.driver_out, sizeof reply.driver_out);
    return 0;
}

static int register_dma_buf(int device, struct ib_uverbs_ioctl_hdr *header) {
    struct call call = {CALL_REGISTER_DMA_BUF};
    *(struct ib_uverbs_reg_mr *)call.in = (struct ib_uverbs_reg_mr){
        .start = number(header, UVERBS_ATTR_REG_DMABUF_MR_OFFSET),
        .length = number(header, UVERBS_ATTR_REG_DMABUF_MR_LENGTH),
        .hca_va = number(header, UVERBS_ATTR_REG_DMABUF_MR_IOVA),
        .pd_handle = number(header, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE),
        .access_flags = number(header, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS),
    };
    struct reply reply;
    int error = call_kernel(device, &call, number(header, UVERBS_ATTR_REG_DMABUF_MR_FD), &reply);
    if (!error) {
        const struct ib_uverbs_reg_mr_resp *answer = (void *)reply.out;
        attribute(header, UVERBS_ATTR_REG_DMABUF_MR_HANDLE)->data = answer->mr_handle;
        write_output(attribute(header, UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY), &answer->lkey, sizeof answer->lkey);
        write_output(attribute(header, UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY), &answer->rkey, sizeof answer->rkey);
    }
    return error;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (request != RDMA_VERBS_IOCTL || card_of(fd) < 0)
        return syscall(SYS_ioctl, fd, request, argument);

    struct ib_uverbs_ioctl_hdr *header = argument;
    int error = EPROTONOSUPPORT;
    if (header->object_id == UVERBS_OBJECT_DEVICE && header->method_id == UVERBS_METHOD_INVOKE_WRITE)
        error = invoke_write(fd, header);
    else if (header->object_id == UVERBS_OBJECT_MR && header->method_id == UVERBS_METHOD_REG_DMABUF_MR)
        error = register_dma_buf(fd, header);
    return error ? fail_with(error) : 0;
}
