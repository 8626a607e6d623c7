/* What the test programs share: checks, and buffers in host memory or on a stand-in GPU. */
#pragma once
#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Who speaks in a failure's message. */
static const char *speaker = "test";

static inline void require(bool holds, const char *what, long detail) {
    if (!holds) {
        fprintf(stderr, "%s: %s (%ld)\n", speaker, what, detail);
        exit(1);
    }
}

#define MUST(call) do { long status = (call); require(!status, #call, status); } while (0)

/* Calls a function of the CUDA driver, whose arguments must all be as wide as a pointer. */
#define CUDA(name, ...) MUST(((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))(__VA_ARGS__))

/* Whether this process keeps its buffers on a GPU. */
static bool is_on_gpu;
static void *stream;

static inline void use_gpu(long ordinal) {
    void *context;
    CUDA("cuInit", 0L);
    CUDA("cuDevicePrimaryCtxRetain", &context, ordinal);
    CUDA("cuCtxSetCurrent", context);
    CUDA("cuStreamCreate", &stream, 1L);
    is_on_gpu = true;
}

static inline unsigned char *allocate(size_t len) {
    void *bytes;
    if (is_on_gpu)
        CUDA("cuMemAlloc_v2", &bytes, len);
    else
        bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return bytes;
}

static inline void copy(void *into, const void *from, size_t len) {
    if (is_on_gpu && len) {
        CUDA("cuMemcpyAsync", into, from, len, stream);
        CUDA("cuStreamSynchronize", stream);
    } else {
        memcpy(into, from, len);
    }
}



static inline unsigned char *pattern(size_t len, size_t seed) {
    unsigned char *bytes = malloc(len + 1);
    for (size_t place = 0; place < len; place++)
        bytes[place] = (place * 2654435761u >> 13) + seed;
    return bytes;
}

static inline void fill(unsigned char *bytes, size_t len, size_t seed) {
    unsigned char *wanted = pattern(len, seed);
    copy(bytes, wanted, len);
    free(wanted);
}

static inline void check(const unsigned char *bytes, size_t len, size_t seed) {
    unsigned char *wanted = pattern(len, seed), *found = malloc(len + 1);
    copy(found, bytes, len);
    require(memcmp(found, wanted, len) == 0, "wrong bytes", len);
    free(wanted);
    free(found);
}

static const uint64_t ALL_ACCESS = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

static inline struct fid_mr *register_memory(struct fid_domain *domain, void *bytes, size_t len, uint64_t access,
                                             uint64_t key, uint64_t flags) {
    struct fid_mr *region;
    struct fi_mr_attr attr = {.mr_iov = &(struct iovec){bytes, len}, .iov_count = 1, .access = access, .requested_key = key,
                              .iface = is_on_gpu ? FI_HMEM_CUDA : FI_HMEM_SYSTEM};
    MUST(fi_mr_regattr(domain, &attr, flags, &region));
    return region;
}
