//! A bar on standard error, if that is a terminal, for a size that takes more than a second.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::plan::Step;

const PATIENCE: Duration = Duration::from_secs(1);

pub struct Progress {
    is_wanted: bool,
    since: Instant,
    bar: Option<ProgressBar>,
}

impl Progress {
    pub fn new(is_wanted: bool, step: &Step) -> Self {
        let is_wanted = is_wanted && !step.flow.run_infinitely && io::stderr().is_terminal();
        Self { is_wanted, since: Instant::now(), bar: None }
    }

    /// Shows how many thousandths are `done` of the size after `rows`, of `all` sizes.
    pub fn show(&mut self, done: u32, rows: usize, all: usize) {
        if !self.is_wanted || self.since.elapsed() < PATIENCE || rows >= all {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(" [{bar:40}] {percent:>3}% {msg}");
            let style = style.expect("the template is valid").progress_chars("=> ");
            let which =
                if all > 1 { format!("of size {} of {all}", rows + 1) } else { "done".into() };
            let bar =
                ProgressBar::new(1000).with_style(style).with_finish(ProgressFinish::AndClear);
            bar.with_message(format!("{which}; Ctrl-C reports now"))
        });
        bar.set_position(done.into());
    }

    /// Makes way for a row.
    pub fn clear(&mut self) {
        (self.since, self.bar) = (Instant::now(), None);
    }
}
