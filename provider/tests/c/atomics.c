/* Atomics: their arithmetic, their arrays and their order. */

#include "check.h"

#define KEY 1

/* Each operation that is said to be valid is run, as an update and as a fetch. */
#define CHECK_TYPE(type, datatype, is_integer) do { \
	type *target = (type *)theirs, first = (type)-6, operand = 3, old; \
	type results[FI_ATOMIC_OP_LAST] = { \
		[FI_MIN] = first < operand ? first : operand, [FI_MAX] = first < operand ? operand : first, \
		[FI_SUM] = first + operand, [FI_BOR] = (type)(-6 | 3), [FI_BAND] = -6 & 3, \
		[FI_BXOR] = (type)(-6 ^ 3), [FI_ATOMIC_READ] = first, [FI_ATOMIC_WRITE] = operand}; \
	for (int op = 0; op <= FI_ATOMIC_WRITE; op++) { \
		bool is_bitwise = op == FI_BOR || op == FI_BAND || op == FI_BXOR; \
		bool is_valid = results[op] && (is_integer || !is_bitwise); \
		IS(fi_fetch_atomicvalid(a.ep, datatype, op, &most), is_valid ? 0 : -FI_EOPNOTSUPP); \
		if (!is_valid) \
			continue; \
		target[0] = target[1] = target[2] = first; \
		if (op != FI_ATOMIC_READ) { \
			POST(fi_atomic(a.ep, &operand, 1, NULL, a.peer, 0, KEY, datatype, op, NULL)); \
			IS(NEXT(a.tx).flags, FI_ATOMIC | FI_WRITE); \
		} \
		POST(fi_fetch_atomic(a.ep, &operand, 1, NULL, &old, NULL, a.peer, sizeof(type), KEY, datatype, op, NULL)); \
		IS(NEXT(a.tx).flags, FI_ATOMIC | FI_READ); \
		TRUE(old == first && target[0] == results[op] && target[1] == results[op] && target[2] == first); \
	} \
	IS(fi_compare_atomicvalid(a.ep, datatype, FI_CSWAP, &most), is_integer ? 0 : -FI_EOPNOTSUPP); \
	for (int i = 0; i < 2 * is_integer; i++) { \
		POST(fi_compare_atomic(a.ep, &operand, 1, NULL, i ? &first : &operand, NULL, &old, NULL, a.peer, \
				       2 * sizeof(type), KEY, datatype, FI_CSWAP, NULL)); \
		NEXT(a.tx); \
		TRUE(old == first && target[2] == (i ? operand : first)); \
	} \
} while (0)

static void *open_target(size_t len)
{
	void *theirs = calloc(1, len);
	struct fi_info *hints = hints_for(FI_ATOMIC);
	hints->tx_attr->msg_order = FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
	open_pair(hints);
	expose(&b, theirs, len, KEY);
	return theirs;
}

CASE(each_valid_atomic_does_its_arithmetic)
{
	void *theirs = open_target(24);
	size_t most;
	CHECK_TYPE(int32_t, FI_INT32, true);
	CHECK_TYPE(uint32_t, FI_UINT32, true);
	CHECK_TYPE(int64_t, FI_INT64, true);
	CHECK_TYPE(uint64_t, FI_UINT64, true);
	CHECK_TYPE(float, FI_FLOAT, false);
	CHECK_TYPE(double, FI_DOUBLE, false);
}

CASE(a_bad_atomic_changes_nothing)
{
	uint64_t *theirs = open_target(16), ones[3] = {1, 1, 1}, old[3];
	struct fi_atomic_attr attr;
	IS(fi_query_atomic(a.domain, FI_INT8, FI_SUM, &attr, 0), -FI_EOPNOTSUPP);
	OK(fi_query_atomic(a.domain, FI_DOUBLE, FI_SUM, &attr, FI_FETCH_ATOMIC));
	IS(attr.size, 8);
	IS(fi_atomic(a.ep, ones, 1, NULL, a.peer, 0, KEY, FI_UINT64, FI_PROD, NULL), -FI_EOPNOTSUPP);
	POST(fi_atomic(a.ep, ones, 3, NULL, a.peer, 0, KEY, FI_UINT64, FI_SUM, ID(1)));
	IS(FAILURE(a.tx, FI_EACCES).op_context, 1);
	POST(fi_fetch_atomic(a.ep, ones, 3, NULL, old, NULL, a.peer, 0, 404, FI_UINT64, FI_SUM, ID(2)));
	IS(FAILURE(a.tx, FI_EACCES).op_context, 2);
	ssize_t misaligned = fi_atomic(a.ep, ones, 1, NULL, a.peer, 4, KEY, FI_UINT64, FI_SUM, NULL);
	TRUE(misaligned || take(a.tx).error.err);
	QUIET(a.tx);
	OK(theirs[0] || theirs[1]);
}

CASE(arrays_longer_than_the_queue_are_updated_and_fetched)
{
	enum { N = 5000 };
	static int32_t numbers[N], old[N];
	int32_t *theirs = open_target(sizeof(numbers));
	for (int i = 0; i < N; i++)
		numbers[i] = i;
	struct fi_ioc from[] = {{numbers, 3}, {numbers + 3, N - 3}}, to[] = {{old, N - 7}, {old + N - 7, 7}};
	POST(fi_atomicv(a.ep, from, NULL, 2, a.peer, 0, KEY, FI_INT32, FI_SUM, NULL));
	POST(fi_fetch_atomicv(a.ep, from, NULL, 2, to, NULL, 2, a.peer, 0, KEY, FI_INT32, FI_SUM, NULL));
	POST(fi_atomic(a.ep, numbers, N, NULL, a.peer, 0, KEY, FI_INT32, FI_SUM, NULL));
	for (int i = 0; i < 3; i++)
		NEXT(a.tx);
	POST(fi_compare_atomic(a.ep, numbers + 8, 2, NULL, (&(int32_t[]){0, 99}), NULL, numbers, NULL, a.peer, 0, KEY,
			       FI_INT32, FI_CSWAP, NULL));
	NEXT(a.tx);
	TRUE(numbers[0] == 0 && numbers[1] == 3 && theirs[0] == 8);
	for (int i = 1; i < N; i++)
		TRUE(old[i] == i && theirs[i] == 3 * i);
	QUIET(a.tx);
}

CASE(atomics_take_effect_in_the_order_posted)
{
	enum { N = 200 };
	uint64_t old[N], *theirs = open_target(8);
	for (uint64_t i = 0; i < N; i++) {
		POST(fi_inject_atomic(a.ep, &i, 1, a.peer, 0, KEY, FI_UINT64, FI_ATOMIC_WRITE));
		POST(fi_inject_atomic(a.ep, &i, 1, a.peer, 0, KEY, FI_UINT64, FI_SUM));
		POST(fi_fetch_atomic(a.ep, NULL, 1, NULL, &old[i], NULL, a.peer, 0, KEY, FI_UINT64, FI_ATOMIC_READ, NULL));
	}
	for (int i = 0; i < N; i++)
		NEXT(a.tx);
	for (int i = 0; i < N; i++)
		IS(old[i], 2 * i);
	IS(*theirs, 2 * (N - 1));
}
