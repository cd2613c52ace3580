//! `read_lat`: one read at a time.

use anyhow::Result;

use super::reader::Reader;
use super::timing;
use crate::measure::Record;
use crate::plan::Step;
use crate::worker::Worker;

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    let mut reader = Reader::open(worker, step)?;
    let record = timing::trips(worker, step, |worker| {
        worker.wait(|worker| Ok(reader.try_read(worker)?.then_some(())))?;
        reader.drain(worker)
    })?;
    reader.close(worker)?;
    Ok(record)
}
