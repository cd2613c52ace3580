/* Sends and receives, tagged or not, and datagrams. */

#include "check.h"

CASE(messages_of_every_size_match_in_order)
{
	size_t lens[] = {LONG, 0, 1, 8192, 3 * LONG, 8193, 64};
	char *got[COUNT(lens)];
	open_pair(hints_for(FI_MSG));
	for (size_t i = 0; i < COUNT(lens); i++) {
		char *bytes = pattern(i, lens[i]);
		POST(fi_send(a.ep, bytes, lens[i], NULL, a.peer, ID(i)));
	}
	for (size_t i = 0; i < COUNT(lens); i++) {
		got[i] = malloc(3 * LONG);
		POST(fi_recv(b.ep, got[i], 3 * LONG, NULL, FI_ADDR_UNSPEC, ID(i)));
	}
	for (size_t n = 0; n < COUNT(lens); n++) {
		struct fi_cq_tagged_entry entry = NEXT(b.rx);
		size_t i = (size_t)entry.op_context;
		IS(entry.flags, FI_MSG | FI_RECV);
		IS(entry.len, lens[i]);
		OK(memcmp(got[i], pattern(i, lens[i]), lens[i]));
		IS(NEXT(a.tx).flags, FI_MSG | FI_SEND);
	}
}

CASE(tags_match_but_for_the_ignored_bits)
{
	open_pair(hints_for(FI_MSG | FI_TAGGED));
	POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, ID(1)));
	POST(fi_trecv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0x1200, 0xff, ID(2)));
	POST(fi_trecv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, ~0ULL, ID(3)));
	POST(fi_tinject(a.ep, NULL, 0, a.peer, ~0ULL));
	struct fi_cq_tagged_entry entry = NEXT(b.rx);
	TRUE(entry.op_context == ID(3) && entry.tag == ~0ULL && entry.flags == (FI_TAGGED | FI_RECV));
	POST(fi_tinject(a.ep, NULL, 0, a.peer, 0x1334));
	POST(fi_tinject(a.ep, NULL, 0, a.peer, 0x1234));
	entry = NEXT(b.rx);
	TRUE(entry.op_context == ID(2) && entry.tag == 0x1234);
	QUIET(b.rx);
}

CASE(vectors_gather_and_scatter)
{
	open_pair(hints_for(FI_TAGGED));
	for (size_t len = 100; len <= LONG; len += LONG - 100) {
		char *sent = pattern(len, len), *got = calloc(1, len + 10);
		struct iovec from[] = {{sent, 7}, {NULL, 0}, {sent + 7, 50}, {sent + 57, len - 57}};
		struct iovec to[] = {{got + len - 30, 30}, {got, len - 30}, {got + len, 10}};
		POST(fi_trecvv(b.ep, to, NULL, 3, FI_ADDR_UNSPEC, 1, 0, NULL));
		POST(fi_tsendv(a.ep, from, NULL, 4, a.peer, 1, NULL));
		IS(NEXT(b.rx).len, len);
		NEXT(a.tx);
		OK(memcmp(got + len - 30, sent, 30) || memcmp(got, sent + 30, len - 30) || got[len]);
	}
	size_t too_many = a.info->tx_attr->iov_limit + 1;
	IS(fi_tsendv(a.ep, calloc(too_many, sizeof(struct iovec)), NULL, too_many, a.peer, 1, NULL), -FI_EINVAL);
}

CASE(an_injected_buffer_is_free_at_once)
{
	open_pair(hints_for(FI_TAGGED));
	size_t len = a.info->tx_attr->inject_size;
	char *sent = pattern(1, len), *got = malloc(len);
	POST(fi_tinject(a.ep, sent, len, a.peer, 1));
	memcpy(sent, pattern(2, len), len);
	POST(fi_tsendmsg(a.ep, TAGGED(sent, len, 2, 7), FI_INJECT));
	memset(sent, 0, len);
	for (int tag = 1; tag <= 2; tag++) {
		POST(fi_trecv(b.ep, got, len, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
		NEXT(b.rx);
		OK(memcmp(got, pattern(tag, len), len));
	}
	/* The flag has a completion, and the call has none. */
	IS(NEXT(a.tx).op_context, 7);
	QUIET(a.tx);
	IS(fi_tinject(a.ep, sent, len + 1, a.peer, 1), -FI_EMSGSIZE);
}

CASE(remote_data_comes_with_its_message)
{
	char *bytes = pattern(0, LONG), *got = malloc(LONG);
	open_pair(hints_for(FI_MSG));
	POST(fi_senddata(a.ep, bytes, LONG, NULL, ~0ULL, a.peer, NULL));
	POST(fi_injectdata(a.ep, bytes, 1, 0, a.peer));
	POST(fi_sendmsg(a.ep, &(struct fi_msg){.addr = a.peer, .data = 5}, 0));
	for (int i = 0; i < 3; i++) {
		POST(fi_recv(b.ep, got, LONG, NULL, FI_ADDR_UNSPEC, NULL));
		struct fi_cq_tagged_entry entry = NEXT(b.rx);
		IS(entry.flags, FI_MSG | FI_RECV | (i < 2 ? FI_REMOTE_CQ_DATA : 0));
		IS(entry.data, i ? 0 : ~0ULL);
	}
}

static struct outcome probe(uint64_t tag, void *context, uint64_t flags)
{
	POST(fi_trecvmsg(b.ep, TAGGED(NULL, 0, tag, context), flags));
	return take(b.rx);
}

CASE(a_message_is_peeked_at_claimed_or_discarded)
{
	struct fi_context claim;
	open_pair(hints_for(FI_TAGGED));
	for (size_t len = 10; len <= LONG; len += LONG - 10) {
		char *got = malloc(len);
		IS(probe(1, NULL, FI_PEEK).error.err, FI_ENOMSG);
		for (int i = 0; i < 4; i++) {
			char *bytes = pattern(i, len);
			POST(fi_tsenddata(a.ep, bytes, len, NULL, i, a.peer, 1, NULL));
		}
		POST(fi_tinject(a.ep, NULL, 0, a.peer, 2));
		UNTIL(!probe(2, NULL, FI_PEEK | FI_DISCARD).error.err);
		struct fi_cq_tagged_entry seen = probe(1, ID(9), FI_PEEK).entry;
		TRUE(seen.op_context == ID(9) && seen.len == len && seen.tag == 1 && !seen.buf);

		IS(probe(1, &claim, FI_PEEK | FI_CLAIM).entry.len, len);
		POST(fi_trecv(b.ep, got, len, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
		IS(NEXT(b.rx).data, 1);
		POST(fi_trecvmsg(b.ep, TAGGED(got, len, 1, &claim), FI_CLAIM));
		IS(NEXT(b.rx).op_context, &claim);
		OK(memcmp(got, pattern(0, len), len));
		IS(fi_trecvmsg(b.ep, TAGGED(got, len, 1, &claim), FI_CLAIM), -FI_EINVAL);

		IS(probe(1, &claim, FI_PEEK | FI_CLAIM).entry.data, 2);
		IS(probe(1, &claim, FI_CLAIM | FI_DISCARD).entry.op_context, &claim);
		seen = probe(1, NULL, FI_PEEK | FI_DISCARD).entry;
		TRUE(seen.data == 3 && seen.len == len);
		for (int i = 0; i < 4; i++)
			NEXT(a.tx);
	}
}

static void post_many(void *start, size_t len, int id)
{
	struct fi_msg msg = {IOV(start, len), NULL, 1, FI_ADDR_UNSPEC, ID(id), 0};
	POST(fi_recvmsg(b.ep, &msg, FI_MULTI_RECV));
}

CASE(many_messages_fill_one_buffer_and_then_the_next)
{
	enum { LEN = 10000 };
	static char buffers[2][3 * LEN + 50], last[LEN];
	int filled[3] = {0};
	open_pair(hints_for(FI_MSG | FI_MULTI_RECV));
	OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){LEN}, sizeof(size_t)));
	post_many(buffers[0], sizeof(buffers[0]), 0);
	post_many(buffers[1], sizeof(buffers[1]), 1);
	POST(fi_recv(b.ep, last, LEN, NULL, FI_ADDR_UNSPEC, ID(2)));
	for (int i = 0; i < 7; i++) {
		char *bytes = pattern(i, LEN);
		POST(fi_senddata(a.ep, bytes, LEN, NULL, i, a.peer, NULL));
	}
	for (int i = 0; i < 7; i++) {
		struct fi_cq_tagged_entry entry = NEXT(b.rx);
		size_t buffer = entry.data / 3;
		IS(entry.op_context, buffer);
		IS(entry.buf, buffer < 2 ? buffers[buffer] + entry.data % 3 * LEN : last);
		OK(memcmp(entry.buf, pattern(entry.data, LEN), LEN));
		IS(!!(entry.flags & FI_MULTI_RECV), ++filled[buffer] == 3);
	}
	post_many(buffers[0], sizeof(buffers[0]), 5);
	OK(fi_cancel(&b.ep->fid, ID(5)));
	TRUE(FAILURE(b.rx, FI_ECANCELED).flags & FI_MULTI_RECV);
}

CASE(a_post_leaves_though_its_sender_stops_calling)
{
	enum { BURST = 11 };
	char *bytes = pattern(0, LONG), *got = malloc(LONG);
	open_pair(hints_for(FI_MSG));
	driven_count = 0;
	/* The first round has to make the link too. */
	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < BURST; i++)
			OK(fi_inject(a.ep, bytes, 8, a.peer));
		OK(fi_send(a.ep, bytes, LONG, NULL, a.peer, NULL));
		for (int i = 0; i <= BURST; i++) {
			POST(fi_recv(b.ep, got, LONG, NULL, FI_ADDR_UNSPEC, NULL));
			IS(NEXT(b.rx).len, i < BURST ? 8 : LONG);
		}
	}
}

CASE(a_sender_that_is_told_to_try_again_loses_nothing)
{
	size_t sent = 0, got;
	ssize_t result;
	open_pair(hints_for(FI_TAGGED));
	/* None of these can end before a receive is posted. */
	while (!(result = fi_tsendmsg(a.ep, TAGGED(&sent, sizeof(sent), 1, 0), FI_MATCH_COMPLETE | FI_INJECT)))
		sent++;
	IS(result, -FI_EAGAIN);
	TRUE(sent > 0);
	for (size_t i = 0; i < sent; i++) {
		POST(fi_trecv(b.ep, &got, sizeof(got), NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
		NEXT(b.rx);
		IS(got, i);
		NEXT(a.tx);
	}
	OK(fi_tsendmsg(a.ep, TAGGED(&sent, sizeof(sent), 1, 0), FI_INJECT));
}

CASE(datagrams_arrive_whole_with_their_source)
{
	struct fi_info *hints = hints_for(FI_MSG | FI_SOURCE);
	hints->ep_attr->type = FI_EP_DGRAM;
	if (!strcmp(getenv("WEFTLINE_TRANSPORT"), "shm")) {
		/* Shared memory has none. */
		IS(fi_getinfo(VERSION, NULL, NULL, 0, hints, &a.info), -FI_ENODATA);
		return;
	}
	open_pair(hints);
	size_t len = a.info->ep_attr->max_msg_size;
	char *sent = pattern(1, len + 1), *got = malloc(len);
	IS(fi_send(a.ep, sent, len + 1, NULL, a.peer, NULL), -FI_EMSGSIZE);
	POST(fi_recv(b.ep, got, len, NULL, FI_ADDR_UNSPEC, ID(1)));
	POST(fi_send(a.ep, sent, len, NULL, a.peer, ID(2)));
	IS(NEXT(a.tx).op_context, 2);
	struct outcome next = take(b.rx);
	TRUE(next.entry.op_context == ID(1) && next.entry.len == len && next.source == b.peer);
	OK(memcmp(got, sent, len));

	POST(fi_recv(b.ep, got, 3, NULL, FI_ADDR_UNSPEC, NULL));
	POST(fi_inject(a.ep, sent, 10, a.peer));
	IS(FAILURE(b.rx, FI_ETRUNC).olen, 7);
	POST(fi_recv(b.ep, got, len, NULL, FI_ADDR_UNSPEC, ID(3)));
	OK(fi_cancel(&b.ep->fid, ID(3)));
	IS(FAILURE(b.rx, FI_ECANCELED).op_context, 3);
	QUIET(a.tx);
}

CASE(a_receive_far_behind_a_buffer_of_many_takes_its_message)
{
	static char many[1000];
	struct node silent;
	open_pair(hints_for(FI_MSG | FI_DIRECTED_RECV | FI_MULTI_RECV));
	open_node(&silent, a.info);
	fi_addr_t talker = b.peer, other = meet(&b, &silent);
	struct fi_msg wanted = {.msg_iov = IOV(many, sizeof(many)), .iov_count = 1, .addr = other};
	POST(fi_recvmsg(b.ep, &wanted, FI_MULTI_RECV | FI_TRANSMIT_COMPLETE));
	for (int i = 0; i < 300; i++)
		POST(fi_recv(b.ep, NULL, 0, NULL, other, NULL));
	POST(fi_recv(b.ep, NULL, 0, NULL, talker, ID(1)));
	POST(fi_inject(a.ep, NULL, 0, a.peer));
	IS(NEXT(b.rx).op_context, 1);
}

CASE(a_thousand_injected_sends_wait_for_their_matches)
{
	open_pair(hints_for(FI_TAGGED));
	for (size_t i = 0; i < 1000; i++)
		POST(fi_tsendmsg(a.ep, TAGGED(&i, sizeof(i), 1, 0), FI_INJECT | FI_MATCH_COMPLETE));
	for (size_t i = 0, got; i < 1000; i++) {
		POST(fi_trecv(b.ep, &got, sizeof(got), NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
		NEXT(b.rx);
		IS(got, i);
	}
}
