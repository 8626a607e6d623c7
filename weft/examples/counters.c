/* Reads Weft's live counters through libfabric, after three messages to itself.
 *
 *     cc -o counters counters.c -lfabric
 *     weft run -- ./counters
 */
#include <stdio.h>
#include <stdlib.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

enum { WEFT_OPT_COUNTERS = 0x57454654, WEFT_OPT_PEER_COUNTERS = 0x57454655 };
enum { MESSAGES = 3, PATIENCE_MS = 20000 };

#define CHECK(call) check(call, #call)

static void check(ssize_t result, const char *call)
{
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", call, fi_strerror((int)-result));
        exit(1);
    }
}

/* The text may grow between the call that gives its length and the next one. */
static void print_option(struct fid_ep *ep, const char *title, int option)
{
    char *text = NULL;
    size_t len = 0;
    int result;
    while ((result = fi_getopt(&ep->fid, FI_OPT_ENDPOINT, option, text, &len)) == -FI_ETOOSMALL)
        check((text = realloc(text, len)) ? 0 : -FI_ENOMEM, "realloc");
    check(result, "fi_getopt");
    printf("%s: %s\n", title, text);
    free(text);
}

int main(void)
{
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
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_UNSPEC};
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_av_open(domain, &av_attr, &av, NULL));
    CHECK(fi_cq_open(domain, &cq_attr, &cq, NULL));
    CHECK(fi_endpoint(domain, info, &ep, NULL));
    CHECK(fi_ep_bind(ep, &av->fid, 0));
    CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_enable(ep));

    char name[FI_NAME_MAX], room[MESSAGES + 1][8];
    size_t name_len = sizeof name;
    fi_addr_t myself;
    CHECK(fi_getname(&ep->fid, name, &name_len));
    check(fi_av_insert(av, name, 1, &myself, 0, NULL) == 1 ? 0 : -FI_EINVAL, "fi_av_insert");

    /* One receive is left over, and shows as rx_posted=1. */
    for (int i = 0; i <= MESSAGES; i++)
        CHECK(fi_trecv(ep, room[i], sizeof room[i], NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    for (int i = 0; i < MESSAGES; i++)
        CHECK(fi_tsend(ep, "hello", 5, NULL, myself, 0, NULL));
    for (int i = 0; i < 2 * MESSAGES; i++) {
        struct fi_cq_entry entry;
        CHECK(fi_cq_sread(cq, &entry, 1, NULL, PATIENCE_MS));
    }

    print_option(ep, "endpoint", WEFT_OPT_COUNTERS);
    print_option(ep, "peers", WEFT_OPT_PEER_COUNTERS);

    struct fid *opened[] = {&ep->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid};
    for (size_t i = 0; i < sizeof opened / sizeof *opened; i++)
        CHECK(fi_close(opened[i]));
    fi_freeinfo(info);
    fi_freeinfo(hints);
    return 0;
}
