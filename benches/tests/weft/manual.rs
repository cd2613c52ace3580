//! Completions and the man page.

use std::collections::BTreeSet;
use std::process::Command;

use crate::process::Weft;

const COMMANDS: [&str; 9] =
    ["write_bw", "serve", "survey", "info", "run", "plot", "compare", "completions", "man"];

fn printed(arguments: &str) -> String {
    let ended = Weft::run(arguments);
    assert_eq!(ended.status, Some(0), "{ended:?}");
    ended.stdout
}

/// The long flags that a command's help lists.
fn flags(command: &str) -> BTreeSet<String> {
    let help = printed(&format!("{command} -h"));
    let lines = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    let flags =
        lines.filter_map(|line| line.split([' ', '[', '=']).find(|it| it.starts_with("--")));
    flags.filter(|&it| it != "--version").map(|it| it.trim_end_matches('.').into()).collect()
}

/// What bash offers for the last of `words`.
fn offers(script: &str, words: &[&str]) -> BTreeSet<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    let ask = r#"source "$0"; COMP_WORDS=(weft "$@") COMP_CWORD=$#
        _weft weft "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    let bash =
        Command::new("bash").args(["-c", ask]).arg(file.path()).args(words).output().unwrap();
    String::from_utf8(bash.stdout).unwrap().split_whitespace().map(Into::into).collect()
}

#[test]
fn bash_completes_every_command_and_exactly_its_flags() {
    let script = printed("completions bash");
    let first = offers(&script, &[""]);
    for command in COMMANDS {
        assert!(first.contains(command), "{command}: {first:?}");
        assert_eq!(offers(&script, &[command, "--"]), flags(command), "{command}");
    }
    assert_eq!(Vec::from_iter(offers(&script, &["tag_lat", "--transport", "v"])), ["verbs"]);
}

#[test]
fn the_page_and_the_other_shells_have_every_flag() {
    let page = printed("man").replace("\\-", "-");
    let scripts = ["zsh", "fish"].map(|shell| printed(&format!("completions {shell}")));
    for flag in COMMANDS.into_iter().flat_map(flags) {
        assert!(page.contains(&format!("\\fB{flag}\\fR")), "{flag}");
        assert!(scripts.iter().all(|script| script.contains(&flag[2..])), "{flag}");
    }
    Weft::run("completions csh").assert_failed(2, "bash, elvish, fish");
}
