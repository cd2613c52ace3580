//! `read_lat`: one read at a time.

use anyhow::Result;

use super::reader::Reader;
use super::timing::{self, How, Origin, Stream};
use crate::measure::Record;
use crate::plan::Step;
use crate::worker::Worker;

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    let key = worker.barrier(None)?;
    let mut reader = Reader::open(worker, step, key)?;
    let record = timing::trips(worker, step, |worker| {
        worker.wait(|worker| Ok(reader.try_post(worker, How::PLAIN)?.then_some(())))?;
        reader.confirm(worker)
    })?;
    reader.close(worker)?;
    Ok(record)
}
