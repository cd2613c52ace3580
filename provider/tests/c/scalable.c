/* Scalable endpoints. */

#include "check.h"

#define N 4

CASE(four_rx_contexts_each_receive_what_was_addressed_to_them)
{
	struct fid_ep *tx[N], *rx[N];
	struct fid_cq *tx_cq[N], *rx_cq[N];
	static int got[N][N * N + 1][2];
	struct fi_info *hints = hints_for(FI_MSG | FI_NAMED_RX_CTX | FI_SOURCE);
	open_scalable(&a, hints, N);
	open_scalable(&b, hints, N);
	meet(&a, &b);
	meet(&b, &a);
	for (int i = 0; i < N; i++) {
		tx[i] = open_context(&a, FI_TRANSMIT, i, &tx_cq[i]);
		rx[i] = open_context(&b, FI_RECV, i, &rx_cq[i]);
		/* Each has receives to spare, which could take another's messages. */
		for (int n = 0; n <= N * N; n++)
			POST(fi_recv(rx[i], got[i][n], sizeof(got[i][n]), NULL, FI_ADDR_UNSPEC, got[i][n]));
	}
	/* Context `to` gets to + 1 messages from each sender. */
	for (int from = 0; from < N; from++)
		for (int to = 0; to < N; to++)
			for (int n = 0; n <= to; n++)
				POST(fi_inject(tx[from], (&(int[]){from, to}), sizeof(int[2]), fi_rx_addr(a.peer, to, 4)));
	for (int to = 0; to < N; to++) {
		int counts[N] = {0};
		for (int n = 0; n < N * (to + 1); n++) {
			struct outcome next = take(rx_cq[to]);
			int *message = next.entry.op_context;
			TRUE(message && next.source == b.peer && message[1] == to);
			TRUE(++counts[message[0]] <= to + 1);
		}
	}
	for (int i = 0; i < N; i++) {
		QUIET(rx_cq[i]);
		IS(fi_close(&b.ep->fid), -FI_EBUSY);
		CLOSE(rx[i]);
	}
	CLOSE(b.ep);
}

CASE(an_access_makes_its_event_at_the_context_that_it_names)
{
	struct fid_cq *rx_cq[2];
	char theirs[2];
	struct fi_info *hints = hints_for(FI_RMA | FI_NAMED_RX_CTX);
	open_scalable(&a, hints, 2);
	open_scalable(&b, hints, 2);
	struct fid_ep *tx = open_context(&a, FI_TRANSMIT, 1, &a.tx);
	open_context(&b, FI_RECV, 0, &rx_cq[0]);
	expose(&b, theirs, 2, 1);
	open_context(&b, FI_RECV, 1, &rx_cq[1]);
	meet(&a, &b);
	for (int i = 0; i < 2; i++) {
		POST(fi_inject_writedata(tx, &"ab"[i], 1, i, fi_rx_addr(a.peer, i, 4), i, 1));
		IS(NEXT(rx_cq[i]).data, i);
		QUIET(rx_cq[!i]);
	}
	OK(memcmp(theirs, "ab", 2));
}

CASE(a_context_that_is_not_ready_refuses_its_own_calls)
{
	struct fid_ep *tx, *rx, *other;
	open_scalable(&a, hints_for(FI_MSG | FI_RMA), 2);
	meet(&a, &a);
	OK(fi_tx_context(a.ep, 0, NULL, &tx, NULL));
	OK(fi_rx_context(a.ep, 0, NULL, &rx, NULL));
	IS(fi_rx_context(a.ep, 2, NULL, &other, NULL), -FI_EINVAL);
	IS(fi_rx_context(a.ep, 0, NULL, &other, NULL), -FI_EBUSY);
	IS(fi_enable(tx), -FI_ENOCQ);
	IS(fi_enable(rx), -FI_ENOCQ);
	OK(fi_ep_bind(tx, &open_cq(&a)->fid, FI_TRANSMIT));
	IS(fi_inject(tx, NULL, 0, a.peer), -FI_EOPBADSTATE);
	IS(fi_write(tx, NULL, 0, NULL, a.peer, 0, 0, NULL), -FI_EOPBADSTATE);
	IS(fi_recv(rx, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL), -FI_EOPBADSTATE);
	IS(fi_send(a.ep, NULL, 0, NULL, a.peer, NULL), -FI_EOPBADSTATE);
	OK(fi_enable(tx));
	IS(fi_recv(tx, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL), -FI_EOPNOTSUPP);
	IS(fi_ep_bind(tx, &open_counter(&a)->fid, FI_SEND), -FI_EOPBADSTATE);
}

CASE(a_send_waits_for_a_late_context_and_fails_for_a_missing_one)
{
	struct fi_info *hints = hints_for(FI_MSG | FI_NAMED_RX_CTX);
	open_scalable(&a, hints, 2);
	open_scalable(&b, hints, 2);
	struct fid_ep *tx = open_context(&a, FI_TRANSMIT, 0, &a.tx);
	meet(&a, &b);
	POST(fi_send(tx, NULL, 0, NULL, fi_rx_addr(a.peer, 2, 4), ID(2)));
	IS(FAILURE(a.tx, FI_EINVAL).op_context, 2);
	POST(fi_send(tx, NULL, 0, NULL, fi_rx_addr(a.peer, 1, 4), ID(1)));
	linger();
	struct fid_ep *late = open_context(&b, FI_RECV, 1, &b.rx);
	POST(fi_recv(late, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	NEXT(b.rx);
	IS(NEXT(a.tx).op_context, 1);
}

CASE(a_lone_context_of_each_kind_opens_and_closes_apart)
{
	char theirs = 0;
	struct fi_info *hints = hints_for(FI_MSG | FI_RMA);
	struct fid_cq *unused;
	open_scalable(&a, hints, 1);
	open_scalable(&b, hints, 1);
	CLOSE(open_context(&b, FI_TRANSMIT, 0, &unused));
	struct fid_ep *late = open_context(&b, FI_RECV, 0, &b.rx);
	struct fid_ep *tx = open_context(&a, FI_TRANSMIT, 0, &a.tx), *rx = open_context(&a, FI_RECV, 0, &a.rx);
	expose(&b, &theirs, 1, 1);
	POST(fi_recv(late, NULL, 0, NULL, FI_ADDR_UNSPEC, ID(1)));
	POST(fi_inject(tx, NULL, 0, meet(&a, &b)));
	IS(NEXT(b.rx).op_context, 1);
	POST(fi_inject_write(tx, "x", 1, a.peer, 0, 1));
	CLOSE(tx);
	POST(fi_recv(rx, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	UNTIL(theirs == 'x');
	CLOSE(rx);
	CLOSE(a.ep);
	CLOSE(a.av);
}

CASE(an_rx_context_inherits_its_endpoints_option)
{
	size_t least = 123, got = 0;
	open_scalable(&a, hints_for(FI_MSG), 2);
	OK(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof(least)));
	struct fid_ep *rx = open_context(&a, FI_RECV, 1, &a.rx);
	OK(fi_getopt(&rx->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &got, &(size_t){sizeof(got)}));
	IS(got, least);
}
