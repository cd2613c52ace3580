//! Hands counts to the `metrics` crate's recorder.

use metrics::{Label, counter, gauge};

use super::{ContextStats, Traffic};
use crate::Transport;

fn record(prefix: &str, labels: &[Label], mut traffic: Traffic, unmatched: usize) {
    for (name, &mut count) in traffic.counts() {
        counter!(format!("{prefix}_{name}_total"), labels.iter()).absolute(count);
    }
    gauge!(format!("{prefix}_unmatched"), labels.iter()).set(unmatched as f64);
}

fn with(labels: &[Label], key: &'static str, value: impl ToString) -> Vec<Label> {
    [labels, &[Label::new(key, value.to_string())]].concat()
}

impl ContextStats {
    fn labels(&self, given: &[(&str, &str)]) -> Vec<Label> {
        let given = given.iter().map(|&(key, value)| Label::new(key.to_owned(), value.to_owned()));
        with(&Vec::from_iter(given), "context", self.context)
    }

    /// Gives the `metrics` crate's recorder a counter for each field of [`Traffic`], such as
    /// `weftline_messages_sent_total`, and the gauges `weftline_unmatched` and `weftline_links`. Each has
    /// `labels` and `context`, and the last `transport` too. Call it on a timer, or before each scrape.
    pub fn export(&self, labels: &[(&str, &str)]) {
        let labels = self.labels(labels);
        record("weftline", &labels, self.traffic, self.unmatched);
        for transport in [Transport::Shm, Transport::Verbs, Transport::Tcp] {
            let count = self.links.iter().filter(|link| link.transport == transport).count();
            gauge!("weftline_links", with(&labels, "transport", transport)).set(count as f64);
        }
    }

    /// The same for each link, under names such as `weftline_link_messages_sent_total`, with the labels `peer`,
    /// `peer_context` and `transport` too. Every new peer makes new series, so have the recorder drop idle ones.
    pub fn export_links(&self, labels: &[(&str, &str)]) {
        let labels = self.labels(labels);
        for link in &self.links {
            let labels = with(&labels, "peer", link.target.peer.serial);
            let labels = with(&labels, "peer_context", link.target.context.unwrap_or(0));
            let labels = with(&labels, "transport", link.transport);
            record("weftline_link", &labels, link.traffic, link.unmatched);
        }
    }
}
