/* How the library that is preloaded into a program calls the fake kernel. */
#pragma once
#include <stdint.h>

/* The folder that stands for the root of the host: it has sys/ and dev/infiniband/. */
#define ROOT_VARIABLE "WEFT_FAKE_EFA"
#define DOORBELLS_VARIABLE "WEFT_FAKE_EFA_COUNTS_DOORBELLS"

/*
 * An open device is a connection to the socket dev/infiniband/uverbsN.socket. What a program maps of
 * the device lies in the file dev/infiniband/uverbsN.
 */
#define SOCKET_SUFFIX ".socket"
enum { DEVICE_MAJOR = 231, FIRST_DEVICE_MINOR = 192 };

/* That file is cut into areas. An area's number, modulo AREA_KINDS, says what it holds. */
enum { AREA_SIZE = 1 << 20 };
enum area_kind { SEND_RING, SEND_DOORBELL, RECEIVE_RING, RECEIVE_DOORBELL, CQ_RING, CQ_DOORBELL, AREA_KINDS };

/* Beside the commands of <rdma/ib_user_verbs.h>, there are these. */
enum {
    /* Sent first, and fails as open(2) would. */
    CALL_OPEN = 200,
    /* Takes a struct ib_uverbs_reg_mr whose `start` is an offset into the descriptor. */
    CALL_REGISTER_DMA_BUF,
    /* Takes a struct address_range, whose pages the process no longer maps. */
    CALL_UNMAPPED,
};

struct address_range {
    uint64_t start, end;
};

/* A descriptor may come with it: a completion channel, or the GPU memory to register. */
struct call {
    uint32_t command;
    uint32_t out_len, driver_out_len;
    /* For a registration by address: why the pages cannot be pinned, or 0. */
    int32_t pin_error;
    /* If they are a GPU's: where they start in the descriptor. */
    uint64_t gpu_offset;
    uint64_t locked_memory_limit;
    _Alignas(8) uint8_t in[256];
    _Alignas(8) uint8_t driver_in[64];
};

struct reply {
    int32_t error;
    _Alignas(8) uint8_t out[512];
    _Alignas(8) uint8_t driver_out[128];
};
