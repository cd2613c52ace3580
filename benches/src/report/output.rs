//! Where a report goes.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use serde::Serialize;

use super::Style;
use crate::args::Args;
use crate::terminal::print;

/// A file of results.
struct Sheet(PathBuf, File);

impl Sheet {
    fn create(path: PathBuf) -> Result<Self> {
        match File::create(&path) {
            Ok(file) => Ok(Self(path, file)),
            Err(error) => Err(anyhow!("cannot write {path:?}: {error}; choose another file")),
        }
    }

    fn line(&self, text: &str) -> Result<()> {
        writeln!(&self.1, "{text}")
            .map_err(|error| anyhow!("cannot write {:?}: {error}; choose another file", self.0))
    }
}

/// Standard output, and any files. They are made at once, so that a bad path does not cost a run.
#[derive(Default)]
pub struct Output {
    json: Option<Sheet>,
    csv: Option<Sheet>,
    pub(super) style: Style,
    pub(super) port: Option<u8>,
    pub(super) gpu: Option<u32>,
    pub(super) huge_pages: bool,
}

impl Output {
    /// All that the flags ask for.
    pub fn of(args: &Args) -> Result<Self> {
        Ok(Self {
            csv: args.style.csv.clone().flatten().map(Sheet::create).transpose()?,
            style: args.style.clone(),
            port: args.ib_port,
            gpu: args.use_cuda,
            huge_pages: args.use_hugepages,
            ..Self::open(args.json_path())?
        })
    }

    /// Only the JSON's file, if there is one.
    pub fn open(json: Option<PathBuf>) -> Result<Self> {
        Ok(Self { json: json.map(Sheet::create).transpose()?, ..Self::default() })
    }

    /// Writes the JSON, if it is wanted.
    pub fn write(&self, json: &impl Serialize) -> Result<()> {
        let Some(sheet) = &self.json else { return Ok(()) };
        sheet.line(&serde_json::to_string_pretty(json)?)
    }

    /// Writes a line of the CSV, if it is wanted.
    pub(super) fn record(&self, fields: impl Iterator<Item = String>) -> Result<()> {
        if self.style.csv.is_none() {
            return Ok(());
        }
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(fields)?;
        let text = String::from_utf8(writer.into_inner()?)?;
        let line = text.trim_end_matches('\n');
        self.csv.as_ref().map_or_else(|| print(line), |sheet| sheet.line(line))
    }

    /// Whether standard output has the header and the table.
    pub(super) fn has_table(&self) -> bool {
        self.style.output.is_none() && self.style.csv != Some(None)
    }
}
