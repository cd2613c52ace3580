/* Reads and writes: their completions at both ends, and their order. */

#include "check.h"

#define KEY 7

static void check_read(uint64_t events)
{
	char *theirs = pattern(1, LONG);
	open_pair(hints_for(FI_RMA | events));
	expose(&b, theirs, LONG, KEY);
	for (size_t len = 8; len < LONG; len += LONG - 16) {
		char *got = malloc(len);
		POST(fi_read(a.ep, got, len, NULL, a.peer, 8, KEY, ID(len)));
		struct fi_cq_tagged_entry entry = NEXT(a.tx);
		TRUE(entry.op_context == ID(len) && entry.flags == (FI_RMA | FI_READ));
		OK(memcmp(got, theirs + 8, len));
		if (events) {
			entry = NEXT(b.rx);
			TRUE(!entry.op_context && entry.flags == (FI_RMA | FI_REMOTE_READ));
		}
		POST(fi_write(a.ep, got, len, NULL, a.peer, 0, KEY, NULL));
		IS(NEXT(a.tx).flags, FI_RMA | FI_WRITE);
		if (events) {
			IS(NEXT(b.rx).flags, FI_RMA | FI_REMOTE_WRITE);
			OK(memcmp(got, theirs, len));
		}
		QUIET(b.rx);
	}
	QUIET(a.tx);
	QUIET(a.rx);
}

CASE(a_read_completes_at_its_initiator_alone) { check_read(0); }
CASE(fi_rma_event_adds_events_at_the_target) { check_read(FI_RMA_EVENT); }

CASE(a_fenced_delivery_covers_earlier_operations)
{
	enum { WRITES = 8 };
	static struct { char blocks[WRITES][LONG]; uint64_t sum, flag; } theirs;
	size_t sum = sizeof(theirs.blocks), flag = sum + 8;
	prepare(&a, hints_for(FI_RMA | FI_ATOMIC | FI_TAGGED | FI_FENCE), FI_SELECTIVE_COMPLETION);
	prepare(&b, a.info, 0);
	enable_pair();
	expose(&b, &theirs, sizeof(theirs), KEY);
	uint64_t flags = FI_FENCE | FI_DELIVERY_COMPLETE | FI_COMPLETION;
	for (uint64_t round = 1; round <= 4; round++) {
		char *bytes = pattern(round, sum);
		for (size_t at = 0; at < sum; at += LONG)
			POST(fi_writemsg(a.ep, ACCESS(bytes + at, LONG, at, KEY, 0), FI_INJECT_COMPLETE));
		POST(fi_inject_atomic(a.ep, &(uint64_t){1}, 1, a.peer, sum, KEY, FI_UINT64, FI_SUM));
		/* A short operation, which could otherwise overtake the long ones. */
		POST(round % 2 ? fi_writemsg(a.ep, ACCESS(&round, 8, flag, KEY, round), flags) :
				 fi_tsendmsg(a.ep, TAGGED(NULL, 0, 0, round), flags));
		IS(NEXT(a.tx).op_context, round);
		OK(memcmp(theirs.blocks, bytes, sum));
		IS(theirs.sum, round);
		IS(theirs.flag, (round - 1) | 1);
	}
	QUIET(a.tx);
}

CASE(a_fenced_delivery_covers_an_earlier_long_message)
{
	enum { LEN = 16 * LONG };
	static char got[LEN];
	uint64_t theirs = 0;
	prepare(&a, hints_for(FI_RMA | FI_TAGGED | FI_FENCE), FI_SELECTIVE_COMPLETION);
	prepare(&b, a.info, 0);
	enable_pair();
	expose(&b, &theirs, 8, KEY);
	for (uint64_t round = 1; round <= 3; round++) {
		char *bytes = pattern(round, LEN);
		if (round > 1)
			POST(fi_trecv(b.ep, got, LEN, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
		POST(fi_tsendmsg(a.ep, TAGGED(bytes, LEN, 1, 0), 0));
		POST(fi_writemsg(a.ep, ACCESS(&round, 8, 0, KEY, round), FI_FENCE | FI_DELIVERY_COMPLETE | FI_COMPLETION));
		if (round == 1) {
			QUIET(a.tx);
			IS(theirs, 0);
			POST(fi_trecv(b.ep, got, LEN, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
		}
		IS(NEXT(a.tx).op_context, round);
		OK(memcmp(got, bytes, LEN));
	}
}

CASE(messages_and_accesses_keep_their_order_and_wait_for_no_match)
{
	static char theirs[LONG];
	char *bytes = pattern(1, LONG);
	struct fi_info *hints = hints_for(FI_RMA | FI_TAGGED);
	hints->tx_attr->msg_order = FI_ORDER_SAW | FI_ORDER_SAR | FI_ORDER_WAS | FI_ORDER_RAS;
	open_pair(hints);
	expose(&b, theirs, LONG, KEY);
	POST(fi_trecv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 2, 0, NULL));
	POST(fi_tsendmsg(a.ep, TAGGED(bytes, LONG, 1, 0), FI_MORE));
	POST(fi_writemsg(a.ep, ACCESS(bytes, LONG, 0, KEY, 0), FI_MORE));
	POST(fi_tsendmsg(a.ep, TAGGED(NULL, 0, 2, 0), 0));
	IS(NEXT(b.rx).tag, 2);
	OK(memcmp(theirs, bytes, LONG));
}

CASE(the_order_that_was_asked_for_holds_without_fences)
{
	static char theirs[LONG], got[LONG];
	struct fi_info *hints = hints_for(FI_RMA);
	hints->tx_attr->msg_order = FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_WAR;
	open_pair(hints);
	expose(&b, theirs, LONG, KEY);
	char *bytes = pattern(1, LONG);
	POST(fi_write(a.ep, bytes, LONG, NULL, a.peer, 0, KEY, NULL));
	POST(fi_write(a.ep, "second", 6, NULL, a.peer, LONG - 6, KEY, NULL));
	POST(fi_read(a.ep, got, LONG, NULL, a.peer, 0, KEY, NULL));
	POST(fi_write(a.ep, "fourth", 6, NULL, a.peer, LONG - 6, KEY, NULL));
	for (int i = 0; i < 4; i++)
		NEXT(a.tx);
	OK(memcmp(got, bytes, LONG - 6) || memcmp(got + LONG - 6, "second", 6));
}

CASE(a_write_with_data_makes_an_entry_and_takes_no_receive)
{
	static char theirs[LONG];
	char *bytes = pattern(1, LONG), word[] = "word";
	open_pair(hints_for(FI_RMA | FI_MSG));
	expose(&b, theirs, LONG, KEY);
	POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, ID(1)));
	POST(fi_writedata(a.ep, bytes, LONG, NULL, ~0ULL, a.peer, 0, KEY, ID(2)));
	struct fi_cq_tagged_entry entry = NEXT(b.rx);
	IS(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
	TRUE(!entry.op_context && entry.data == ~0ULL);
	OK(memcmp(theirs, bytes, LONG));
	IS(NEXT(a.tx).op_context, 2);

	POST(fi_inject_writedata(a.ep, word, 4, 5, a.peer, 0, KEY));
	word[0] = 0;
	IS(NEXT(b.rx).data, 5);
	OK(memcmp(theirs, "word", 4));
	POST(fi_inject_writedata(a.ep, NULL, 0, 6, a.peer, 0, KEY));
	IS(NEXT(b.rx).data, 6);
	QUIET(a.tx);
}

CASE(vectors_are_written_and_read)
{
	static char theirs[LONG], got[LONG];
	open_pair(hints_for(FI_RMA));
	expose(&b, theirs, LONG, KEY);
	for (size_t len = 100; len <= LONG; len += LONG - 100) {
		char *bytes = pattern(len, len);
		struct iovec from[] = {{bytes, 1}, {bytes + 1, 40}, {bytes + 41, len - 41}};
		struct iovec to[] = {{got + 30, len - 30}, {got, 30}};
		POST(fi_writev(a.ep, from, NULL, 3, a.peer, 0, KEY, NULL));
		NEXT(a.tx);
		POST(fi_readv(a.ep, to, NULL, 2, a.peer, 0, KEY, NULL));
		NEXT(a.tx);
		OK(memcmp(got + 30, bytes, len - 30) || memcmp(got, bytes + len - 30, 30));
	}
}
