/* What libfabric and librdmacm link to, and the card does not have. */
#include <errno.h>
#include <stddef.h>

#define FAILS(name) int name(void) { return EOPNOTSUPP; }
#define IS_NULL(name) void *name(void) { errno = EOPNOTSUPP; return NULL; }

FAILS(efadv_query_cq) FAILS(efadv_query_mr) FAILS(efadv_query_qp_wqs)
FAILS(ibv_attach_mcast) FAILS(ibv_detach_mcast) FAILS(ibv_destroy_srq)
FAILS(ibv_copy_ah_attr_from_kern) FAILS(ibv_copy_path_rec_from_kern) FAILS(ibv_copy_qp_attr_from_kern)
FAILS(ibv_get_device_index) FAILS(ibv_get_pkey_index) FAILS(ibv_query_pkey)
FAILS(ibv_query_ece) FAILS(ibv_set_ece)

IS_NULL(ibv_create_cq) IS_NULL(ibv_create_qp) IS_NULL(ibv_create_srq) IS_NULL(ibv_reg_dmabuf_mr)
IS_NULL(ibv_get_device_guid) IS_NULL(ibv_get_sysfs_path) IS_NULL(ibv_query_qp_data_in_order)

int ibv_read_sysfs_file(void) { return -1; }
