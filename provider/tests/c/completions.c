/* When an operation completes, and what its entry says. */

#include "check.h"
#include <sys/prctl.h>
#include <sys/wait.h>

CASE(only_the_match_level_waits_for_a_receive)
{
	uint64_t levels[] = {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE};
	char got;
	open_pair(hints_for(FI_TAGGED));
	for (size_t i = 0; i < COUNT(levels); i++) {
		POST(fi_tsendmsg(a.ep, TAGGED("x", 1, i, i), levels[i]));
		IS(NEXT(a.tx).op_context, i);
	}
	/* What was delivered is there to be seen. */
	POST(fi_trecvmsg(b.ep, TAGGED(NULL, 0, 2, 0), FI_PEEK));
	IS(NEXT(b.rx).len, 1);
	POST(fi_tsendmsg(a.ep, TAGGED("m", 1, 9, 9), FI_MATCH_COMPLETE));
	QUIET(a.tx);
	POST(fi_trecv(b.ep, &got, 1, NULL, FI_ADDR_UNSPEC, 9, 0, NULL));
	IS(NEXT(a.tx).op_context, 9);
}

CASE(a_message_that_was_transmitted_outlives_its_sender)
{
	char got = 0;
	open_pair(hints_for(FI_TAGGED));
	POST(fi_tsendmsg(a.ep, TAGGED("x", 1, 1, 0), FI_TRANSMIT_COMPLETE));
	NEXT(a.tx);
	CLOSE(a.ep);
	POST(fi_trecv(b.ep, &got, 1, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	NEXT(b.rx);
	IS(got, 'x');
}

CASE(the_default_level_is_the_endpoints)
{
	struct fi_info *hints = hints_for(FI_MSG);
	hints->tx_attr->op_flags = FI_MATCH_COMPLETE;
	open_pair(hints);
	POST(fi_send(a.ep, NULL, 0, NULL, a.peer, ID(1)));
	OK(fi_control(&a.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_TRANSMIT | FI_DELIVERY_COMPLETE}));
	POST(fi_send(a.ep, NULL, 0, NULL, a.peer, ID(2)));
	IS(NEXT(a.tx).op_context, 2);
	POST(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	IS(NEXT(a.tx).op_context, 1);
}

CASE(selective_completion_reports_what_asks_and_what_fails)
{
	char got[3];
	prepare(&a, hints_for(FI_TAGGED | FI_RMA), FI_SELECTIVE_COMPLETION);
	prepare(&b, a.info, FI_SELECTIVE_COMPLETION);
	enable_pair();
	POST(fi_trecv(b.ep, &got[0], 1, NULL, FI_ADDR_UNSPEC, 1, 0, ID(1)));
	POST(fi_trecvmsg(b.ep, TAGGED(&got[1], 1, 1, 2), FI_COMPLETION));
	POST(fi_trecv(b.ep, &got[2], 1, NULL, FI_ADDR_UNSPEC, 1, 0, ID(3)));
	POST(fi_tsend(a.ep, "a", 1, NULL, a.peer, 1, ID(1)));
	POST(fi_tsendmsg(a.ep, TAGGED("b", 1, 1, 2), FI_COMPLETION));
	POST(fi_tsendmsg(a.ep, TAGGED("cd", 2, 1, 3), 0));
	IS(NEXT(a.tx).op_context, 2);
	IS(NEXT(b.rx).op_context, 2);
	IS(FAILURE(b.rx, FI_ETRUNC).op_context, 3);
	OK(memcmp(got, "abc", 3));
	POST(fi_write(a.ep, "x", 1, NULL, a.peer, 0, 404, ID(4)));
	IS(FAILURE(a.tx, FI_EACCES).op_context, 4);
	QUIET(a.tx);
}

CASE(each_format_writes_its_own_fields_and_no_more)
{
	size_t sizes[] = {
		[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
		[FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
		[FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
	};
	open_node(&a, hints_for(FI_TAGGED));
	open_domain(&b, a.info);
	for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
		struct fi_cq_tagged_entry entries[3] = {0};
		char got[3], *bytes = (char *)entries;
		OK(fi_cq_open(b.domain, &(struct fi_cq_attr){.format = format}, &b.rx, NULL));
		OK(fi_endpoint(b.domain, b.info, &b.ep, NULL));
		OK(fi_ep_bind(b.ep, &b.av->fid, 0));
		OK(fi_ep_bind(b.ep, &b.rx->fid, FI_TRANSMIT | FI_RECV));
		OK(fi_enable(b.ep));
		meet(&a, &b);
		for (int i = 0; i < 3; i++) {
			POST(fi_trecv(b.ep, got, 3, NULL, FI_ADDR_UNSPEC, 5, 0, ID(1 + i)));
			struct fi_msg_tagged msg = {IOV("hi", 2), NULL, 1, a.peer, 5, 0, NULL, 6};
			POST(fi_tsendmsg(a.ep, &msg, FI_DELIVERY_COMPLETE | FI_REMOTE_CQ_DATA));
			NEXT(a.tx);
		}
		IS(fi_cq_read(b.rx, entries, 2), 2);
		for (int i = 0; i < 2; i++) {
			struct fi_cq_tagged_entry whole = {ID(1 + i), FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 2, got, 6, 5};
			OK(memcmp(bytes + i * sizes[format], &whole, sizes[format]));
		}
		IS(bytes[2 * sizes[format]], 0);
	}
}

CASE(a_truncated_receive_says_how_much_was_lost)
{
	open_pair(hints_for(FI_TAGGED));
	IS(fi_cq_readerr(b.rx, &(struct fi_cq_err_entry){0}, 0), -FI_EAGAIN);
	for (size_t len = 100; len <= LONG; len += LONG - 100) {
		char *sent = pattern(len, len), *got = calloc(1, len);
		POST(fi_trecv(b.ep, got, 60, NULL, FI_ADDR_UNSPEC, 0, ~0ULL, ID(1)));
		POST(fi_tsend(a.ep, sent, len, NULL, a.peer, 7, NULL));
		struct fi_cq_err_entry error = FAILURE(b.rx, FI_ETRUNC);
		TRUE(error.op_context == ID(1) && error.tag == 7);
		TRUE(error.len == 60 && error.olen == len - 60 && error.flags == (FI_TAGGED | FI_RECV));
		OK(memcmp(got, sent, 60) || got[60]);
		NEXT(a.tx);
	}
}

CASE(a_cancelled_receive_ends_once_and_takes_nothing)
{
	char got[2] = {0};
	open_pair(hints_for(FI_MSG));
	POST(fi_recv(b.ep, &got[0], 1, NULL, FI_ADDR_UNSPEC, ID(1)));
	POST(fi_recv(b.ep, &got[1], 1, NULL, FI_ADDR_UNSPEC, ID(2)));
	OK(fi_cancel(&b.ep->fid, ID(1)));
	IS(FAILURE(b.rx, FI_ECANCELED).op_context, 1);
	POST(fi_inject(a.ep, "x", 1, a.peer));
	IS(NEXT(b.rx).op_context, 2);
	TRUE(!got[0] && got[1] == 'x');
	OK(fi_cancel(&b.ep->fid, ID(1)) || fi_cancel(&b.ep->fid, ID(2)));
	QUIET(b.rx);
}

static void read_into_garbage(int code)
{
	struct fi_cq_err_entry error;
	memset(&error, 0x55, sizeof(error));
	UNTIL(fi_cq_read(b.rx, NULL, 0) == -FI_EAVAIL);
	IS(fi_cq_readerr(b.rx, &error, 0), 1);
	TRUE(error.err == code && error.err_data_size == 0);
	OK(strcmp(fi_cq_strerror(b.rx, error.prov_errno, error.err_data, NULL, 0), fi_strerror(code)));
}

CASE(a_routine_error_is_read_into_an_entry_that_was_not_initialised)
{
	char got;
	open_pair(hints_for(FI_TAGGED));
	POST(fi_trecvmsg(b.ep, TAGGED(NULL, 0, 1, 1), FI_PEEK));
	read_into_garbage(FI_ENOMSG);
	POST(fi_trecv(b.ep, &got, 1, NULL, FI_ADDR_UNSPEC, 1, 0, ID(2)));
	OK(fi_cancel(&b.ep->fid, ID(2)));
	read_into_garbage(FI_ECANCELED);
	POST(fi_trecv(b.ep, &got, 1, NULL, FI_ADDR_UNSPEC, 1, 0, ID(3)));
	POST(fi_tinject(a.ep, "xy", 2, a.peer, 1));
	read_into_garbage(FI_ETRUNC);
}

CASE(what_waits_on_a_dead_peer_fails)
{
	struct fi_info *hints = hints_for(FI_TAGGED | FI_DIRECTED_RECV);
	char name[NAME_LEN], got;
	int pipes[2], ended = 0;
	OK(pipe(pipes));
	pid_t child = fork();
	open_node(&a, hints);
	if (!child) {
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
		OK(fi_getname(&a.ep->fid, name, &(size_t){NAME_LEN}));
		IS(write(pipes[1], name, NAME_LEN), NAME_LEN);
		pause();
	}
	IS(read(pipes[0], name, NAME_LEN), NAME_LEN);
	IS(fi_av_insert(a.av, name, 1, &a.peer, 0, NULL), 1);
	POST(fi_tsendmsg(a.ep, TAGGED("x", 1, 1, 1), FI_MATCH_COMPLETE));
	POST(fi_tsendmsg(a.ep, TAGGED("x", 1, 1, 2), FI_DELIVERY_COMPLETE));
	POST(fi_trecv(a.ep, &got, 1, NULL, a.peer, 1, 0, ID(3)));
	IS(NEXT(a.tx).op_context, 2);
	OK(kill(child, SIGKILL));
	IS(waitpid(child, &ended, 0), child);

	struct fi_cq_err_entry error = FAILURE(a.tx, FI_ECONNABORTED);
	IS(error.op_context, 1);
	TRUE(strstr(fi_cq_strerror(a.tx, error.prov_errno, error.err_data, NULL, 0), "127.0.0.1"));

	char data[300], text[8];
	error = (struct fi_cq_err_entry){.err_data = data, .err_data_size = sizeof(data)};
	UNTIL(fi_cq_read(a.rx, NULL, 0) == -FI_EAVAIL);
	IS(fi_cq_readerr(a.rx, &error, 0), 1);
	TRUE(error.err == FI_ECONNRESET && error.op_context == ID(3));
	TRUE(error.err_data == data && error.err_data_size <= sizeof(data));
	TRUE(strstr(fi_cq_strerror(a.rx, error.prov_errno, data, NULL, 0), "127.0.0.1"));
	fi_cq_strerror(a.rx, error.prov_errno, data, text, sizeof(text));
	IS(strlen(text), sizeof(text) - 1);
	IS(fi_tsend(a.ep, "x", 1, NULL, a.peer, 1, NULL), -FI_EHOSTUNREACH);
}

CASE(a_read_of_no_entries_makes_progress_though_some_are_waiting)
{
	char many[200];
	open_pair(hints_for(FI_MSG | FI_MULTI_RECV));
	POST(fi_recvmsg(b.ep, &(struct fi_msg){IOV(many, sizeof(many)), NULL, 1, FI_ADDR_UNSPEC, NULL, 0}, FI_MULTI_RECV));
	driven[0] = b.rx;
	driven_count = 1;
	for (int i = 0; i < 2; i++) {
		POST(fi_sendmsg(a.ep, &(struct fi_msg){.addr = a.peer}, FI_MATCH_COMPLETE));
		NEXT(a.tx);
	}
}
