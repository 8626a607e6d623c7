/* A client of the sleeping server, in C through libfabric. With no server, it asks itself.
 *
 *     cc -o client client.c -lfabric
 *     weft run -- ./client TEXT [SERVER]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

enum { REQUEST = 1, REPLY = 2, PATIENCE_MS = 20000 };

#define CHECK(call) check(call, #call)

static void check(ssize_t result, const char *call)
{
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", call, fi_strerror((int)-result));
        exit(1);
    }
}

/* Waits for the next completion. */
static struct fi_cq_tagged_entry complete(struct fid_cq *cq)
{
    struct fi_cq_tagged_entry entry;
    struct fi_cq_err_entry failure = {0};
    ssize_t result = fi_cq_sread(cq, &entry, 1, NULL, PATIENCE_MS);
    if (result == -FI_EAVAIL && fi_cq_readerr(cq, &failure, 0) > 0)
        result = -failure.err;
    check(result, "fi_cq_sread");
    return entry;
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3 || strlen(argv[1]) > 512) {
        fprintf(stderr, "usage: %s TEXT [SERVER]\n", argv[0]);
        return 2;
    }

    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_TAGGED;
    hints->ep_attr->type = FI_EP_RDM;
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));

    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_av_open(domain, &av_attr, &av, NULL));
    CHECK(fi_cq_open(domain, &cq_attr, &cq, NULL));
    CHECK(fi_endpoint(domain, info, &ep, NULL));
    CHECK(fi_ep_bind(ep, &av->fid, 0));
    CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_enable(ep));

    /* A request is our own address, then the text. */
    unsigned char request[FI_NAME_MAX + 512], server[FI_NAME_MAX], reply[sizeof request];
    size_t name_len = FI_NAME_MAX, text_len = strlen(argv[1]);
    CHECK(fi_getname(&ep->fid, request, &name_len));
    memcpy(request + name_len, argv[1], text_len);

    int alone = argc == 2;
    memcpy(server, request, name_len);
    if (!alone && strlen(argv[2]) != 2 * name_len)
        check(-FI_EINVAL, "SERVER");
    for (size_t i = 0; !alone && i < name_len; i++)
        check(sscanf(argv[2] + 2 * i, "%2hhx", &server[i]) == 1 ? 0 : -FI_EINVAL, "SERVER");
    fi_addr_t peer;
    check(fi_av_insert(av, server, 1, &peer, 0, NULL) == 1 ? 0 : -FI_EINVAL, "SERVER");

    CHECK(fi_trecv(ep, reply, sizeof reply, NULL, FI_ADDR_UNSPEC, alone ? REQUEST : REPLY, 0, NULL));
    CHECK(fi_tsend(ep, request, name_len + text_len, NULL, peer, REQUEST, NULL));
    for (int left = 2; left > 0; left--) {
        struct fi_cq_tagged_entry entry = complete(cq);
        size_t skip = alone ? name_len : 0;
        if (entry.flags & FI_RECV)
            printf("%s: %.*s\n", info->fabric_attr->prov_name, (int)(entry.len - skip), reply + skip);
    }

    struct fid *opened[] = {&ep->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid};
    for (size_t i = 0; i < sizeof opened / sizeof *opened; i++)
        CHECK(fi_close(opened[i]));
    fi_freeinfo(info);
    fi_freeinfo(hints);
    return 0;
}
