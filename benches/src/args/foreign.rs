//! perftest's flags that weft does not act on. Each is refused, or accepted with a note, by name.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};

/// Flags, each `LONG` or `LONG/SHORT` with `=` after it if it takes a value, and why they are refused.
const REFUSED: &[(&str, &str)] = &[
    ("margin/f=", "weft warms up first, and then measures all of -D"),
    ("report-cycles/C", "times are in microseconds"),
    ("latency_gap=", "--rate spaces the messages of a latency test"),
    ("dualport/O report-per-port", "a run uses one port, so start one for each with -i"),
    ("report-both", "with -b the JSON's directions has each way's figures"),
    ("tos/T=", "it is for rdma_cm, and --tclass sets the same byte"),
    ("retry_count=", "it is for rdma_cm, and -u sets how long the NIC waits"),
    ("hop_limit/L= flow_label=", "the engine fills in the routing header, but for --tclass"),
    ("dlid= force-link=", "the port and the peer say what the path is"),
    ("ipv6 ipv6-addr", "the GID follows HOST's address, or -x names it"),
    ("source_ip/j= bind_source_ip=", "the route to HOST picks it, and a server has --bind"),
    ("dont_xchg_versions", "versions and MTUs are always exchanged"),
    ("mcg/g MGID/M=", "Weftline has no multicast"),
    ("vector/X=", "the engine picks the completion vector"),
    (
        "recv_post_list= inline_recv= use-srq cqe_poll= disable_dynamic_polling",
        "the engine manages the NIC's receive and completion queues",
    ),
    ("use_old_post_send no_lock", "the engine has one way to post"),
    (
        "odp mr_per_qp use-null-mr disable_pcie_relaxed tph_mem= cpu_id= ph=",
        "the engine decides how memory is registered",
    ),
    ("mmap= mmap-offset= payload_file_path=", "buffers are the engine's, and not a file's"),
    ("wait_destroy=", "a run frees everything as it ends, and --persist keeps a server"),
    ("typical_pkt_size=", "it is for the NIC's packet pacing, and --rate_limit is in software"),
    ("write_with_imm send_with_imm unsolicited_write", "notify_bw and notify_lat tell the target"),
    ("data_validation data_validation_debug", "--verify checks every byte"),
    ("pin_cores= numa_node= disable_numa", "threads are pinned near the NIC, or by --cores"),
    (
        "use_cuda_bus_id= use_cuda_dmabuf use_cuda_pcie_mapping use_data_direct cuda_mem_type= \
         gpu_touch=",
        "--use_cuda takes a GPU's number, and the engine decides how to register its memory",
    ),
    (
        "use_rocm= use_rocm_dmabuf use_neuron= use_neuron_dmabuf use_hl= use_mlu= use_mlu_dmabuf \
         use_musa= use_musa_bus_id= use_musa_dmabuf use_musa_pcie_mapping use_opencl= \
         opencl_platform_id= use_ib_dm_dmabuf=",
        "the only device memory here is CUDA's, with --use_cuda",
    ),
    (
        "log_dci_streams= log_active_dci_streams= connectionless",
        "the only connection types are RC and UD",
    ),
    (
        "aes_xts encrypt_on_tx sig_before aes_block_size= data_enc_keys_number= kek_path= \
         credentials_path= data_enc_key_app_path= sig_offload use_ooo no_enhanced_reorder \
         congest_type=",
        "Weftline uses no vendor's extensions",
    ),
    (
        "source_mac/B= dest_mac/E= dest_ip/J= dest_port/K= source_port/k= ethertype/Y= server/Z \
         client/P mac_fwd/v use_rss/G remote_mac= local_mac= remote_ip= local_ip= remote_port= \
         local_port= tcp raw_ipv6 promiscuous sniffer raw_mcast flows= flows_burst= reply_every= \
         vlan_en vlan_pcp=",
        "it is for the raw Ethernet tests, which weft lacks",
    ),
];

/// The same for those whose purpose is met without them.
const NOTED: &[(&str, &str)] = &[
    (
        "rdma_cm/R com_rdma_cm/z comm_rdma_cm",
        "weft meets its peer over TCP and chooses the GID itself, so a stock perftest must run without it",
    ),
    ("perform_warm_up", "weft always warms up"),
];

struct Flag {
    long: &'static str,
    short: Option<char>,
    takes_value: bool,
    reason: &'static str,
}

fn flags(table: &'static [(&str, &str)]) -> impl Iterator<Item = Flag> {
    table.iter().flat_map(|&(words, reason)| {
        words.split_whitespace().map(move |word| {
            let names = word.trim_end_matches('=');
            let (long, short) = names.split_once('/').unwrap_or((names, ""));
            Flag { long, short: short.chars().next(), takes_value: names != word, reason }
        })
    })
}

/// Teaches `command` these flags, and keeps them out of its help.
pub fn add(command: Command) -> Command {
    command.args(flags(REFUSED).chain(flags(NOTED)).map(|flag| {
        let arg = Arg::new(flag.long).long(flag.long).short(flag.short).hide(true);
        if flag.takes_value { arg.num_args(0..=1) } else { arg.action(ArgAction::SetTrue) }
    }))
}

/// The notes on those that were given, or the first refusal.
pub fn judge(matches: &ArgMatches) -> Result<Vec<String>, String> {
    let given = |table| {
        flags(table).filter(|it| matches.value_source(it.long) == Some(ValueSource::CommandLine))
    };
    let name = |flag: &Flag| match flag.short {
        Some(short) => format!("-{short} (--{})", flag.long),
        None => format!("--{}", flag.long),
    };
    if let Some(flag) = given(REFUSED).next() {
        return Err(format!(
            "perftest's {} is not supported: {}; drop it",
            name(&flag),
            flag.reason
        ));
    }
    Ok(given(NOTED)
        .map(|flag| format!("{} changes nothing: {}", name(&flag), flag.reason))
        .collect())
}
