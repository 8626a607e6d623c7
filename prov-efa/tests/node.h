/* Endpoints of weft_efa in one process, for the cases of on_card.c. */
#pragma once
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sched.h>

#include "memory.h"

struct node {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t peer;
    /* The completions that nobody has waited for yet, and the latest of each kind. */
    int completed, failed;
    struct fi_cq_data_entry entry;
    int error;
    char error_text[256];
};

/* What a case may vary. */
static int mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
static const char *domain_name;

/* Most cases use the first two. All that are open are polled, unless one is passive. */
static struct node a, b, c;
static const struct node *passive;

static inline struct fi_info *answers(void) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG | FI_RMA | FI_DIRECTED_RECV | (is_on_gpu ? FI_HMEM : 0);
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = mr_mode;
    hints->domain_attr->name = domain_name ? strdup(domain_name) : NULL;
    hints->fabric_attr->prov_name = strdup("weft_efa");
    MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    fi_freeinfo(hints);
    return info;
}

/* All but fi_enable, which opens the card. */
static inline void prepare_node(struct node *node) {
    *node = (struct node){answers()};
    MUST(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
    MUST(fi_domain(node->fabric, node->info, &node->domain, NULL));
    MUST(fi_av_open(node->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &node->av, NULL));
    MUST(fi_cq_open(node->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_DATA}, &node->cq, NULL));
    MUST(fi_endpoint(node->domain, node->info, &node->ep, NULL));
    MUST(fi_ep_bind(node->ep, &node->av->fid, 0));
    MUST(fi_ep_bind(node->ep, &node->cq->fid, FI_TRANSMIT | FI_RECV));
}

static inline void open_node(struct node *node) {
    prepare_node(node);
    MUST(fi_enable(node->ep));
}

static inline void close_node(struct node *node) {
    struct fid *objects[] = {&node->ep->fid, &node->cq->fid, &node->av->fid, &node->domain->fid, &node->fabric->fid};
    for (size_t index = 0; index < sizeof objects / sizeof *objects; index++)
        MUST(fi_close(objects[index]));
    fi_freeinfo(node->info);
}

static inline void poll_node(struct node *node) {
    struct fi_cq_err_entry error = {0};
    ssize_t count = node == passive || !node->cq ? 0 : fi_cq_read(node->cq, &node->entry, 1);
    if (count == 1) {
        node->completed++;
    } else if (count == -FI_EAVAIL && fi_cq_readerr(node->cq, &error, 0) == 1) {
        node->failed++;
        node->error = error.err;
        fi_cq_strerror(node->cq, error.prov_errno, error.err_data, node->error_text, sizeof node->error_text);
    } else if (node->cq) {
        sched_yield();
    }
}

static inline void poll_all(void) {
    poll_node(&a);
    poll_node(&b);
    poll_node(&c);
}

/* Waits for one of the node's operations. Returns its error, or 0. */
static inline int outcome(struct node *node) {
    while (!node->completed && !node->failed)
        poll_all();
    if (node->failed) {
        node->failed--;
        return node->error;
    }
    node->completed--;
    return 0;
}

static inline void succeeds(struct node *node) {
    int error = outcome(node);
    require(!error, node->error_text, error);
}

static inline void send_message(struct node *from, struct node *to, void *source, void *sink, size_t len) {
    MUST(fi_recv(to->ep, sink, len, NULL, to->peer, NULL));
    MUST(fi_send(from->ep, source, len, NULL, from->peer, NULL));
    succeeds(from);
    succeeds(to);
}

static inline void introduce(struct node *node, struct node *to) {
    char name[256];
    MUST(fi_getname(&node->ep->fid, name, &(size_t){sizeof name}));
    MUST(fi_av_insert(to->av, name, 1, &to->peer, 0, NULL) != 1);
}

static inline void open_pair(void) {
    open_node(&a);
    open_node(&b);
    introduce(&a, &b);
    introduce(&b, &a);
}

/* Afterwards the link is open, and the first packets of each side have arrived. */
static inline void warm_up(void) {
    for (int round = 0; round < 3; round++) {
        send_message(&a, &b, NULL, NULL, 0);
        send_message(&b, &a, NULL, NULL, 0);
    }
}
