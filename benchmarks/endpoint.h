/* A libfabric endpoint of FI_PROVIDER, with a domain, a queue and an address vector to itself. */
#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#include "common.h"

enum { NAME_LEN = 256, CQ_BATCH = 16 };

struct endpoint {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_eq *eq;
    struct fid_ep *ep;
    char name[NAME_LEN];
};

static inline struct fi_info *find_info(enum fi_ep_type type, uint64_t caps,
                                        enum fi_threading threading) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = caps;
    hints->ep_attr->type = type;
    hints->domain_attr->threading = threading;
    /* As Open MPI offers it: device buffers come with a descriptor, so the others are host memory. */
    hints->domain_attr->mr_mode = caps & FI_HMEM ? FI_MR_HMEM : 0;
    REQUIRE(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) == 0);
    fi_freeinfo(hints);
    return info;
}

/* Opens everything but the endpoint itself. */
static inline struct endpoint open_domain(struct fi_info *info) {
    struct endpoint self = {0};
    struct fi_av_attr av_attr = {0};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED};
    struct fi_eq_attr eq_attr = {0};
    REQUIRE(fi_fabric(info->fabric_attr, &self.fabric, NULL) == 0);
    REQUIRE(fi_domain(self.fabric, info, &self.domain, NULL) == 0);
    REQUIRE(fi_cq_open(self.domain, &cq_attr, &self.cq, NULL) == 0);
    if (info->ep_attr->type == FI_EP_MSG)
        REQUIRE(fi_eq_open(self.fabric, &eq_attr, &self.eq, NULL) == 0);
    else
        REQUIRE(fi_av_open(self.domain, &av_attr, &self.av, NULL) == 0);
    return self;
}

/* Frees info. */
static inline void enable_endpoint(struct endpoint *self, struct fi_info *info) {
    size_t name_len = sizeof self->name;
    REQUIRE(fi_endpoint(self->domain, info, &self->ep, NULL) == 0);
    REQUIRE(fi_ep_bind(self->ep, self->eq ? &self->eq->fid : &self->av->fid, 0) == 0);
    REQUIRE(fi_ep_bind(self->ep, &self->cq->fid, FI_TRANSMIT | FI_RECV) == 0);
    REQUIRE(fi_enable(self->ep) == 0);
    REQUIRE(fi_getname(&self->ep->fid, self->name, &name_len) == 0);
    fi_freeinfo(info);
}

/* An RDM endpoint. */
static inline struct endpoint open_endpoint(uint64_t caps, enum fi_threading threading) {
    struct fi_info *info = find_info(FI_EP_RDM, caps, threading);
    struct endpoint self = open_domain(info);
    enable_endpoint(&self, info);
    return self;
}

/* Reads the event queue once. Returns whether it had an event, which must be the expected one. */
static inline int has_event(struct endpoint *self, uint32_t expected, struct fi_eq_cm_entry *entry) {
    uint32_t event;
    ssize_t returned = fi_eq_read(self->eq, &event, entry, sizeof *entry, 0);
    REQUIRE(returned == -FI_EAGAIN || (returned > 0 && event == expected));
    return returned > 0;
}

/* Two MSG endpoints that are connected to each other. */
static inline void open_connection(struct endpoint *client, struct endpoint *server, uint64_t caps,
                                   enum fi_threading threading) {
    struct fi_info *info = find_info(FI_EP_MSG, caps, threading);
    *client = open_domain(info);
    *server = open_domain(info);
    struct fid_pep *passive;
    char name[NAME_LEN];
    size_t name_len = sizeof name;
    REQUIRE(fi_passive_ep(server->fabric, info, &passive, NULL) == 0);
    REQUIRE(fi_pep_bind(passive, &server->eq->fid, 0) == 0);
    REQUIRE(fi_listen(passive) == 0);
    REQUIRE(fi_getname(&passive->fid, name, &name_len) == 0);

    struct fi_eq_cm_entry entry;
    enable_endpoint(client, info);
    REQUIRE(fi_connect(client->ep, name, NULL, 0) == 0);
    while (!has_event(server, FI_CONNREQ, &entry)) REQUIRE(!has_event(client, FI_CONNECTED, &entry));
    enable_endpoint(server, entry.info);
    REQUIRE(fi_accept(server->ep, NULL, 0) == 0);
    for (int connected = 0; connected < 2;)
        connected += has_event(client, FI_CONNECTED, &entry) + has_event(server, FI_CONNECTED, &entry);
    REQUIRE(fi_close(&passive->fid) == 0);
}

static inline void close_endpoint(struct endpoint *self) {
    REQUIRE(fi_close(&self->ep->fid) == 0);
    REQUIRE(fi_close(&self->cq->fid) == 0);
    REQUIRE(fi_close(self->eq ? &self->eq->fid : &self->av->fid) == 0);
    REQUIRE(fi_close(&self->domain->fid) == 0);
    REQUIRE(fi_close(&self->fabric->fid) == 0);
}

static inline fi_addr_t insert_peer(struct endpoint *self, const char *name) {
    fi_addr_t peer;
    REQUIRE(fi_av_insert(self->av, name, 1, &peer, 0, NULL) == 1);
    return peer;
}

/* The number of completions, given what fi_cq_read returned. */
static inline long completions(ssize_t returned) {
    REQUIRE(returned >= 0 || returned == -FI_EAGAIN);
    return returned < 0 ? 0 : returned;
}

/* Reads the queue once, and returns the number of completions. */
static inline long poll_queue(struct endpoint *self) {
    struct fi_cq_tagged_entry entries[CQ_BATCH];
    return completions(fi_cq_read(self->cq, entries, CQ_BATCH));
}

/* Whether a call that posts an operation must be made again. */
static inline int is_busy(ssize_t returned) {
    REQUIRE(returned == 0 || returned == -FI_EAGAIN);
    return returned != 0;
}
