//! Checks a context's books against the things that they count, for simulations.

use super::Protocol;
use super::credit::EVENT;
use super::operation::Task;

fn agree<T: PartialEq + std::fmt::Debug>(what: &str, books: T, found: T) -> Result<(), String> {
    let differ = || format!("{what}: the books say {books:?}, but there are {found:?}");
    if books == found { Ok(()) } else { Err(differ()) }
}

impl Protocol {
    pub(crate) fn audit(&self) -> Result<(), String> {
        let held_by = |link| {
            let messages = self.held.iter().filter(|(_, held)| held.link == link);
            let events = self.event_links.iter().filter(|&&other| other == link).count();
            messages.map(|(_, held)| super::credit::cost(held.envelope.len)).sum::<usize>()
                + events * EVENT
        };
        let mut lent = held_by(None) as isize;
        for (id, link) in self.links.iter() {
            let ops = || self.ops.iter().map(|(_, op)| op).filter(|op| op.link == id);
            let started = |task| matches!(task, Task::Access(job) if self.jobs[job].started);
            let unpaid = |task| matches!(task, Task::Send { paid: false, .. });
            agree("held credit", link.account.held, held_by(Some(id)))?;
            agree(
                "live operations",
                link.live as usize,
                ops().filter(|op| op.holds_flushes).count(),
            )?;
            agree(
                "started accesses",
                link.accesses as usize,
                ops().filter(|op| started(op.task)).count(),
            )?;
            agree(
                "unpaid messages",
                link.unpaid as usize,
                ops().filter(|op| unpaid(op.task)).count(),
            )?;
            let unmatched = self.held.iter().filter(|(_, held)| held.link == Some(id));
            agree("unmatched messages", link.unmatched as usize, unmatched.count())?;
            lent += link.account.borrowed();
        }
        agree("credit lent", self.desk.budget.lent(), lent)?;
        let accesses = self.ops.iter().filter(|(_, op)| matches!(op.task, Task::Access(_)));
        agree("jobs", self.jobs.len(), accesses.count())?;
        let unreported = self.ops.iter().filter(|(_, op)| !op.reported).count();
        let pending = unreported + self.flushes.len() + self.disconnects.len();
        agree("places in the tx queue", self.tx.reserved(), pending)?;
        let changes = self.served.values().flat_map(|served| &served.changes);
        let pending = self.receives.len()
            + self.standing.len()
            + changes.filter(|it| it.request.is_some()).count();
        agree("places in the rx queue", self.rx.reserved(), pending)
    }
}
