/*
 * Notified RMA on the weftline provider: an access that adds one to a counter at its target once all
 * of it is done. Get the operations from a domain:
 *
 *     struct fi_weftline_notify_ops *notify;
 *     fi_open_ops(&domain->fid, FI_WEFTLINE_NOTIFY_OPS, 0, (void **)&notify, NULL);
 *
 * Each returns zero or a negative fabric errno.
 */

#ifndef FI_EXT_WEFTLINE_H
#define FI_EXT_WEFTLINE_H

#include <rdma/fi_atomic.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_rma.h>

#define FI_WEFTLINE_NOTIFY_OPS "weftline_notify_v1"

struct fi_weftline_notify_ops {
	/* Later releases add members at the end. */
	size_t size;

	/*
	 * Gives a region with remote access this many counters, up to 65,536, on each endpoint or rx
	 * context that serves it. Those that stay keep their values, and new ones start at zero.
	 */
	int (*set_counters)(struct fid_mr *mr, size_t count);
	/*
	 * Makes progress on an endpoint or rx context, and reads its counter. Whoever reads a count sees
	 * the data of those writes, and may overwrite the source of those reads.
	 */
	int (*count)(struct fid_ep *ep, struct fid_mr *mr, size_t index, uint64_t *value);
	/* The same, and zeroes the counter without losing what is added meanwhile. */
	int (*reset)(struct fid_ep *ep, struct fid_mr *mr, size_t index, uint64_t *value);

	/*
	 * As fi_writemsg, fi_readmsg, fi_fetch_atomicmsg and fi_compare_atomicmsg, and they add one to the
	 * target's counter `index`. With no such counter, no data moves, and the operation ends with
	 * FI_EACCES.
	 */
	ssize_t (*write)(struct fid_ep *ep, const struct fi_msg_rma *msg, size_t index, uint64_t flags);
	ssize_t (*read)(struct fid_ep *ep, const struct fi_msg_rma *msg, size_t index, uint64_t flags);
	/* These two take one number. */
	ssize_t (*fetch_atomic)(struct fid_ep *ep, const struct fi_msg_atomic *msg, void *result,
				size_t index, uint64_t flags);
	ssize_t (*compare_atomic)(struct fid_ep *ep, const struct fi_msg_atomic *msg, const void *compare,
				  void *result, size_t index, uint64_t flags);
};

#endif
