//! `read_bw`: a stream of reads, which ends when the last one has its data.

use anyhow::Result;

use super::reader::Reader;
use super::timing::{self, Stream};
use crate::measure::Record;
use crate::plan::Step;
use crate::worker::Worker;

pub fn client(worker: &mut Worker, step: &Step) -> Result<Record> {
    let mut reader = Reader::open(worker, step)?;
    let record = timing::stream(worker, step, &mut reader)?;
    reader.close(worker)?;
    Ok(record)
}

impl Stream for Reader {
    #[inline]
    fn try_post(&mut self, worker: &mut Worker) -> Result<bool> {
        self.try_read(worker)
    }

    #[inline]
    fn reap(&mut self, worker: &mut Worker) -> Result<()> {
        Reader::reap(self, worker)
    }

    fn confirm(&mut self, worker: &mut Worker) -> Result<()> {
        self.drain(worker)
    }
}
