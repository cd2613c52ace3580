//! The cases of the C programs in `c/`, which use the provider as libfabric's man pages describe it.

mod harness;

fn run(file: &str, case: &str, transport: &str) {
    let program = harness::compile("cc", &format!("tests/c/{file}.c"), &["-pthread", "-lfabric"]);
    harness::succeed(harness::command(program, transport).arg(case));
}

/// Each case runs on TCP and on shared memory, and on verbs too if it is marked so.
macro_rules! cases {
    ($($file:ident: [$($case:ident $(+ $verbs:ident)?,)*],)*) => {$(
        mod $file {
            $(mod $case {
                cases!(@test $file $case tcp);
                cases!(@test $file $case shm);
                $(cases!(@test $file $case $verbs #[ignore = "needs an RDMA device: scripts/test runs it on Soft-RoCE"]);)?
            })*

            #[test]
            fn every_case_is_listed() {
                let source = include_str!(concat!("c/", stringify!($file), ".c"));
                let cases = source.split("\nCASE(").skip(1).filter_map(|rest| rest.split(')').next());
                assert_eq!(Vec::from_iter(cases), [$(stringify!($case)),*]);
            }
        }
    )*};
    (@test $file:ident $case:ident $transport:ident $(#[$attribute:meta])?) => {
        #[test]
        $(#[$attribute])?
        fn $transport() {
            crate::run(stringify!($file), stringify!($case), stringify!($transport));
        }
    };
}

cases! {
    addresses: [
        a_table_inserts_looks_up_and_removes,
        a_map_inserts_looks_up_and_removes,
        a_bad_name_fails_alone,
        a_receive_gives_its_source_once_that_is_inserted,
        a_directed_receive_takes_only_its_source,
        without_directed_receives_the_source_is_ignored,
        a_peer_that_is_inserted_by_its_service_after_it_spoke_is_a_source,
    ],
    atomics: [
        each_valid_atomic_does_its_arithmetic,
        a_bad_atomic_changes_nothing,
        arrays_longer_than_the_queue_are_updated_and_fetched,
        atomics_take_effect_in_the_order_posted + verbs,
    ],
    completions: [
        only_the_match_level_waits_for_a_receive + verbs,
        a_message_that_was_transmitted_outlives_its_sender,
        the_default_level_is_the_endpoints,
        selective_completion_reports_what_asks_and_what_fails,
        each_format_writes_its_own_fields_and_no_more,
        a_truncated_receive_says_how_much_was_lost,
        a_cancelled_receive_ends_once_and_takes_nothing,
        a_routine_error_is_read_into_an_entry_that_was_not_initialised,
        what_waits_on_a_dead_peer_fails,
        a_read_of_no_entries_makes_progress_though_some_are_waiting,
    ],
    counters: [
        counters_count_each_kind_of_operation_and_its_errors,
        a_regions_counter_counts_what_changes_that_region,
        reads_make_no_entries_where_writes_are_counted,
        a_closed_regions_last_events_go_to_its_own_counter,
    ],
    info: [
        a_refused_hint_is_named_in_the_log,
        hints_get_what_they_ask_for_and_no_other_primary_capability,
        what_is_unsupported_says_so,
        an_object_in_use_does_not_close,
        a_sender_and_a_receiver_need_one_queue_each,
        an_initiator_serves_no_region_and_a_target_starts_nothing,
        a_half_may_name_only_its_direction,
    ],
    messages: [
        messages_of_every_size_match_in_order + verbs,
        tags_match_but_for_the_ignored_bits,
        vectors_gather_and_scatter,
        an_injected_buffer_is_free_at_once,
        remote_data_comes_with_its_message,
        a_message_is_peeked_at_claimed_or_discarded,
        many_messages_fill_one_buffer_and_then_the_next,
        a_post_leaves_though_its_sender_stops_calling + verbs,
        a_sender_that_is_told_to_try_again_loses_nothing,
        datagrams_arrive_whole_with_their_source + verbs,
        a_receive_far_behind_a_buffer_of_many_takes_its_message,
        a_thousand_injected_sends_wait_for_their_matches,
    ],
    notified: [
        each_notified_operation_counts_once_when_it_is_done + verbs,
        counters_are_resized_and_reset_and_a_missing_one_moves_no_data,
    ],
    regions: [
        by_default_keys_are_requested_and_addresses_are_offsets,
        fi_mr_scalable_is_the_default,
        fi_mr_basic_has_provider_keys_and_virtual_addresses + verbs,
        fi_mr_prov_key_ignores_the_requested_key,
        fi_mr_virt_addr_takes_pointers,
        one_region_covers_the_address_space + verbs,
        a_key_is_free_again_once_its_region_closes + verbs,
        a_region_gives_only_the_access_that_it_names,
        an_endpoint_gives_only_the_access_that_it_names,
        local_buffers_may_be_registered + verbs,
        a_descriptor_may_be_anything + verbs,
        a_raw_key_is_mapped_and_used,
        a_region_closes_though_every_receive_is_posted,
    ],
    rma: [
        a_read_completes_at_its_initiator_alone + verbs,
        fi_rma_event_adds_events_at_the_target + verbs,
        a_fenced_delivery_covers_earlier_operations + verbs,
        a_fenced_delivery_covers_an_earlier_long_message + verbs,
        messages_and_accesses_keep_their_order_and_wait_for_no_match,
        the_order_that_was_asked_for_holds_without_fences,
        a_write_with_data_makes_an_entry_and_takes_no_receive,
        vectors_are_written_and_read,
    ],
    scalable: [
        four_rx_contexts_each_receive_what_was_addressed_to_them + verbs,
        an_access_makes_its_event_at_the_context_that_it_names,
        a_context_that_is_not_ready_refuses_its_own_calls,
        a_send_waits_for_a_late_context_and_fails_for_a_missing_one,
        a_lone_context_of_each_kind_opens_and_closes_apart,
        an_rx_context_inherits_its_endpoints_option,
    ],
    threads: [
        four_threads_share_a_scalable_endpoint,
        four_threads_share_a_thread_safe_endpoint,
        control_calls_are_thread_safe_under_fi_thread_domain,
    ],
    waiting: [
        a_blocking_read_ends_with_an_entry_or_its_timeout,
        fi_cq_signal_ends_a_blocking_read,
        after_trywait_the_descriptor_shows_an_arrival + verbs,
        threads_that_wait_on_one_counter_each_wake,
        fi_cq_signal_ends_every_blocking_read_and_is_not_slept_through,
        a_signal_ends_a_blocking_read,
        an_endpoints_two_queues_are_slept_on_together,
        trywait_does_not_sleep_on_a_count_that_was_not_read,
        a_sleeper_hears_of_an_endpoint_that_is_bound_or_enabled,
        a_region_closes_though_its_peer_has_called_trywait,
    ],
}
