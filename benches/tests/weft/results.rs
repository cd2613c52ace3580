//! `weft plot` and `weft compare`. Debian's perftest wrote the files `data/perftest-*`, on Soft-RoCE.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::process::{Ended, Weft, turn};

fn data(name: &str) -> String {
    fs::read_to_string(format!("{}/tests/data/{name}.json", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Runs `weft` with these files after its arguments.
fn on(arguments: &str, files: &[(&str, &[u8])]) -> Ended {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_weft"));
    command.args(arguments.split_whitespace());
    for (name, bytes) in files {
        fs::write(directory.path().join(name), bytes).unwrap();
        command.arg(directory.path().join(name));
    }
    Weft::spawn(command).wait()
}

fn compare(flags: &str, a: impl AsRef<[u8]>, b: impl AsRef<[u8]>) -> Ended {
    on(&format!("compare {flags}"), &[("a.json", a.as_ref()), ("b.json", b.as_ref())])
}

/// The stored run of weft's, with some keys changed.
fn edited(info: Value, results: Value) -> String {
    let mut json: Value = serde_json::from_str(&data("weft-v1-write_bw")).unwrap();
    for (part, mut keys) in [("test_info", info), ("results", results)] {
        json[part].as_object_mut().unwrap().append(keys.as_object_mut().unwrap());
    }
    json.to_string()
}

#[track_caller]
fn assert_says(ended: &Ended, status: i32, words: &str) {
    let text = Vec::from_iter(ended.stdout.split_whitespace()).join(" ");
    assert!(ended.status == Some(status) && text.contains(words), "{words}: {ended:?}");
}

#[test]
fn a_regression_is_a_change_for_the_worse_past_the_threshold() {
    let at = |bandwidth: f64| edited(json!({}), json!({ "BW_average": bandwidth }));
    assert_says(&compare("", at(100.0), at(95.0)), 0, "BW_average[MiB/sec] 100.0 95.00 -5.0%");
    assert_says(&compare("", at(100.0), at(200.0)), 0, "+100.0% better");
    compare("", at(100.0), at(94.0)).assert_failed(1, "BW_average at 65536 bytes, -6.0%");
    assert_says(&compare("--threshold 7%", at(100.0), at(94.0)), 0, "No regression past 7%");
    compare("--threshold -1", at(1.0), at(1.0)).assert_failed(2, "a percentage of 0 or more");

    let before = data("perftest-read_lat");
    compare("", &before, before.replace("438.54", "877.08"))
        .assert_failed(1, "t_typical at 2 bytes, +100.0%");
    let tail = before.replace("percentile_99: 13295.94", "percentile_99: 20000");
    assert_says(&compare("", &before, &tail), 0, "+50.4% worse, not judged");
    compare("--figures percentile_99", &before, &tail).assert_failed(1, "percentile_99 at 2");
    compare("--figures MsgRate", &before, &tail).assert_failed(2, "not both runs have MsgRate");
    let (counted, timed) = (data("perftest-send_lat_ud"), data("perftest-send_lat_timed"));
    let ended = compare("--threshold 1e6", counted, timed);
    assert_says(&ended, 0, "in t_avg.");
    assert_says(&ended, 0, "Connection_type is UD in A and RC in B");
}

#[test]
fn bandwidth_has_one_unit_whichever_the_files_had() {
    let gbits = edited(json!({ "report_gbits": true }), json!({ "BW_average": 1.0 }));
    assert_says(
        &compare("", data("perftest-write_bw"), &gbits),
        0,
        "BW_average[MiB/sec] 15.49 119.2",
    );
    let ended = compare("", data("perftest-write_bw"), data("perftest-write_bw_gbits"));
    assert_says(&ended, 0, "BW_average[MiB/sec] 15.49 34.62");
    assert_says(
        &compare("", data("perftest-write_bw_gbits"), gbits),
        0,
        "BW_average[Gbit/sec] 0.2905 1.000",
    );
    let atomics = data("perftest-atomic_bw");
    assert_says(&compare("", &atomics, &atomics), 0, "BW_average[MiB/sec] 0.04434");
}

#[test]
fn a_run_of_version_1_opens_and_none_of_its_keys_has_gone() {
    let _turn = turn();
    let text = data("weft-v1-write_bw");
    let stored: Value = serde_json::from_str(&text).unwrap();
    let fresh = Weft::run("write_bw --local -s 65536 -n 200 --out_json").json();
    let ended = compare("", &text, &text);
    assert_says(&ended, 0, "BW_peak[MiB/sec] 22362 22362");
    assert_says(&ended, 0, "BW_average[MiB/sec] 22362 22362");
    assert_says(&ended, 0, "MsgRate[Mpps] 0.3578 0.3578");
    for part in ["test_info", "results"] {
        for key in stored[part].as_object().unwrap().keys() {
            assert!(fresh[part].get(key).is_some(), "{part}.{key} has gone");
        }
    }
}

#[test]
fn unlike_runs_are_refused_by_name() {
    let ours = data("weft-v1-write_bw");
    compare("", &ours, data("perftest-read_lat")).assert_failed(2, "b.json\" has read_lat");
    compare("", &ours, data("perftest-write_bw_both")).assert_failed(2, "has write_bw -b");
    compare("", &ours, edited(json!({}), json!({ "MsgSize": 8 })))
        .assert_failed(2, "has size 64K and");
    let ended = compare("", data("perftest-write_bw"), &ours);
    assert_says(&ended, 0, "transport is verbs in A and shm in B");
    assert_says(&ended, 0, "tx_depth is 100 in A and 128 in B");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let old = data("perftest-write_bw");
    // As perftest has written it since 2024.
    let new = json!({
        "test_info": { "test": "RDMA_Write_BW_Test", "Mtu": 4096 },
        "results": { "MsgSize": 65536, "BW_average": 15.49, "MsgRate": 0.000248 },
    });
    for text in [old.clone(), format!("{new:#}")] {
        let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let wide = [u16::to_le_bytes, u16::to_be_bytes]
            .map(|to| Vec::from_iter(text.encode_utf16().flat_map(to)));
        for bytes in [text.as_bytes(), &wide[0], &wide[1]] {
            assert_says(&compare("", &old, bytes), 0, "BW_average[MiB/sec] 15.49 15.49 +0.0%");
        }
    }
}

#[test]
fn a_bad_file_gets_one_line_with_the_cause() {
    let (ours, theirs) = (data("weft-v1-write_bw"), data("perftest-write_bw"));
    let cases = [
        ("", "it is empty"),
        (&ours[..300], "cut short"),
        (&theirs[..theirs.find("248").unwrap()], "cut short"),
        ("#bytes #iterations", "not JSON"),
        ("[]", "no test_info.test"),
        (&edited(json!({ "format_version": 2 }), json!({})), "format_version 2"),
        (&edited(json!({}), json!({ "MsgRate": -1 })), "MsgRate is -1"),
        (&theirs.replace("15.49", "-nan"), "BW_average is \"-nan\""),
        (&theirs.replace("15.49", "3.00"), "unit of BW_average is unknown"),
        (&data("perftest-write_bw_output"), "without --output"),
        (&data("perftest-zeros"), "all 0"),
    ];
    for (text, cause) in cases {
        for ended in [compare("", &ours, text), on("plot", &[("b.json", text.as_bytes())])] {
            ended.assert_failed(2, cause);
            assert!(
                ended.stderr.contains("b.json") && ended.stderr.lines().count() == 1,
                "{ended:?}"
            );
            assert_eq!(ended.stdout, "");
        }
    }
}

#[test]
fn a_plot_has_each_value_and_outside_text_stays_text() {
    let ours = edited(json!({ "Device": "</text><script>\u{1b}\u{ffff}" }), json!({}));
    let theirs = data("perftest-read_lat");
    let files = [("<b>&.json", ours.as_bytes()), ("b.json", theirs.as_bytes())];
    let svg = on("plot", &files);
    for words in [
        "&lt;b&gt;&amp;.json",
        "&lt;script&gt;\u{fffd}\u{fffd}",
        "> 22362 <",
        "> 438.5 <",
        "99.9th",
    ] {
        assert_says(&svg, 0, words);
    }
    assert_says(&on("plot --report_gbits", &files), 0, "> 187.6 <");
    on("plot -o run.json", &files).assert_failed(2, "end it with .svg");
}

#[test]
fn an_endless_run_is_read_as_its_median_row() {
    let rows = [3.0, 9.0, 1.0].map(|rate| serde_json::json!({"MsgSize": 8, "MsgRate": rate}));
    let info = serde_json::json!({"format_version": 1, "test": "tag_bw", "run_infinitely": true});
    let json = serde_json::json!({"test_info": info, "all_results": rows}).to_string();
    assert_says(&compare("", &json, &json), 0, "8 MsgRate[Mpps] 3.000 3.000");
}

#[test]
fn what_weft_writes_today_is_read_back() {
    let _turn = turn();
    let mesh = format!("run -n 2 {} mesh -n 5", env!("CARGO_BIN_EXE_weft"));
    let runs = [
        ("write_bw --local -a -n 5", "8388608 BW_average", "Message size"),
        ("tag_lat --local -n 5", "2 percentile_99.9[usec]", "Median latency"),
        (&mesh, "65536 BW_min", "2 ranks"),
    ];
    for (run, row, drawn) in runs {
        let json = Weft::run(&format!("{run} --out_json")).json().to_string();
        assert_says(&compare("--threshold 0", &json, &json), 0, row);
        assert_says(&on("plot", &[("a.json", json.as_bytes())]), 0, drawn);
    }
}
