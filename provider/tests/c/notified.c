/* Notified RMA. */

#include "check.h"
#include <rdma/fi_ext_weftline.h>

#define KEY 1
#define ATOMIC(operand, op_) (&(struct fi_msg_atomic){ \
	.msg_iov = &(struct fi_ioc){&(uint64_t){operand}, 1}, .iov_count = 1, .addr = a.peer, \
	.rma_iov = &(struct fi_rma_ioc){0, 1, KEY}, .rma_iov_count = 1, .datatype = FI_UINT64, .op = op_})

static struct fi_weftline_notify_ops *notify;
static struct fid_mr *mr;
static uint64_t theirs[LONG / 8];

static void open_target(size_t counters)
{
	open_pair(hints_for(FI_RMA | FI_ATOMIC));
	OK(fi_open_ops(&b.domain->fid, FI_WEFTLINE_NOTIFY_OPS, 0, (void **)&notify, NULL));
	mr = expose(&b, theirs, LONG, KEY);
	OK(notify->set_counters(mr, counters));
}

static uint64_t count(size_t index)
{
	uint64_t value;
	OK(notify->count(b.ep, mr, index, &value));
	return value;
}

CASE(each_notified_operation_counts_once_when_it_is_done)
{
	char *bytes = pattern(1, LONG), *got = malloc(LONG);
	uint64_t old;
	open_target(5);
	POST(notify->write(a.ep, ACCESS(bytes, LONG, 0, KEY, 1), 0, 0));
	UNTIL(count(0));
	OK(memcmp(theirs, bytes, LONG));
	IS(NEXT(a.tx).op_context, 1);

	POST(notify->read(a.ep, ACCESS(got, LONG, 0, KEY, 2), 1, 0));
	UNTIL(count(1));
	memset(theirs, 0, LONG);
	IS(NEXT(a.tx).op_context, 2);
	OK(memcmp(got, bytes, LONG));

	POST(notify->fetch_atomic(a.ep, ATOMIC(5, FI_SUM), &old, 2, 0));
	UNTIL(count(2));
	IS(theirs[0], 5);
	NEXT(a.tx);
	IS(old, 0);

	POST(notify->compare_atomic(a.ep, ATOMIC(9, FI_CSWAP), &(uint64_t){5}, &old, 3, 0));
	UNTIL(count(3));
	IS(theirs[0], 9);
	NEXT(a.tx);
	IS(old, 5);
	QUIET(b.rx);
	for (int i = 0; i < 5; i++)
		IS(count(i), i < 4);
}

CASE(counters_are_resized_and_reset_and_a_missing_one_moves_no_data)
{
	uint64_t value;
	open_target(1);
	POST(notify->write(a.ep, ACCESS(NULL, 0, 0, KEY, 0), 0, FI_DELIVERY_COMPLETE));
	NEXT(a.tx);
	POST(notify->write(a.ep, ACCESS("x", 1, 0, KEY, 0), 1, 0));
	FAILURE(a.tx, FI_EACCES);
	IS(theirs[0], 0);
	IS(notify->count(b.ep, mr, 1, &value), -FI_EINVAL);

	IS(notify->set_counters(mr, 65537), -FI_EINVAL);
	OK(notify->set_counters(mr, 65536));
	POST(notify->write(a.ep, ACCESS("x", 1, 0, KEY, 0), 65535, FI_DELIVERY_COMPLETE));
	NEXT(a.tx);
	IS(count(65535), 1);
	OK(notify->set_counters(mr, 1));
	POST(notify->write(a.ep, ACCESS("y", 1, 0, KEY, 0), 65535, 0));
	FAILURE(a.tx, FI_EACCES);
	OK(notify->reset(b.ep, mr, 0, &value));
	TRUE(value == 1 && count(0) == 0 && *(char *)theirs == 'x');
}
