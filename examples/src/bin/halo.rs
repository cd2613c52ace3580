//! Heat spreads over a plate from its hot top edge. Each rank owns a band of rows, and at every step
//! gives its first and last to its neighbours with notified puts.
//!
//! Run `halo [FILE]` alone or under a launcher: the answer is the same, bit for bit. Rank 0 prints the
//! mean temperature, and writes the plate to FILE as little-endian doubles.

#![forbid(unsafe_code)]

use std::error::Error;
use std::process::ExitCode;

use weftline::{Endpoint, Group, Rights, WindowOptions};

const ROWS: usize = 50;
const COLUMNS: usize = 64;
const STEPS: usize = 200;
const ROW_LEN: usize = COLUMNS * size_of::<f64>();

type Row = [f64; COLUMNS];

fn main() -> ExitCode {
    run().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("halo: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut group = Group::join(Endpoint::builder())?;
    let (rank, size) = (group.rank(), group.size());
    if size > ROWS {
        return Err(format!("{size} ranks cannot share {ROWS} rows; start fewer").into());
    }
    let mut context = group.endpoint().token(0)?.open_pinned()?;

    // A neighbour can be a step ahead, so each side has a slot and a counter for even steps, and for odd.
    let options = WindowOptions::new(Rights::WRITE).counters(4);
    let halos = group.allocate_window(&mut context, 4 * ROW_LEN, options)?;

    // This rank's rows, between two that belong to its neighbours or to the plate's edge.
    let rows = ROWS * (rank + 1) / size - ROWS * rank / size;
    let mut band = vec![[0.0; COLUMNS]; rows + 2];
    band[0] = [100.0; COLUMNS];
    // For each neighbour: its side (0 is above), its rank, the row that it gets, and the row that it gives.
    let above = (rank > 0).then(|| (0, rank - 1, 1, 0));
    let below = (rank + 1 < size).then_some((1, rank + 1, rows, rows + 1));
    let neighbours: Vec<_> = above.into_iter().chain(below).collect();

    for step in 0..STEPS {
        let slot = |side: usize| 2 * (step % 2) + side;
        for &(side, neighbour, ours, _) in &neighbours {
            let (window, slot) = (halos.remote(neighbour), slot(1 - side));
            let row = to_bytes(&band[ours..=ours]);
            context.write(window, (slot * ROW_LEN) as u64, row).notify(slot).post()?;
        }
        context.submit();
        for &(side, _, _, theirs) in &neighbours {
            let arrivals = halos.local().counter(slot(side))?;
            while !arrivals.reached(step as u64 / 2 + 1) {
                group.check()?;
                context.poll();
                std::thread::yield_now();
            }
            let mut bytes = [0; ROW_LEN];
            halos.local().memory().read(slot(side) * ROW_LEN, &mut bytes)?;
            band[theirs].iter_mut().zip(to_numbers(&bytes)).for_each(|(cell, heat)| *cell = heat);
        }
        while let Some(put) = context.take() {
            put.ok()?;
        }
        band = diffuse(&band);
    }

    let plate = group.all_gather(&mut context, &to_bytes(&band[1..=rows]))?.concat();
    if rank == 0 {
        let mean = to_numbers(&plate).sum::<f64>() / (ROWS * COLUMNS) as f64;
        println!("ranks: {size}, steps: {STEPS}, mean temperature: {mean}");
        if let Some(path) = std::env::args_os().nth(1) {
            std::fs::write(&path, plate)
                .map_err(|error| format!("cannot write {path:?}: {error}"))?;
        }
    }
    Ok(())
}

/// One explicit step. The outer rows and columns stay as they are.
fn diffuse(band: &[Row]) -> Vec<Row> {
    let mut next = band.to_vec();
    for y in 1..band.len() - 1 {
        for x in 1..COLUMNS - 1 {
            let around = band[y - 1][x] + band[y + 1][x] + band[y][x - 1] + band[y][x + 1];
            next[y][x] += 0.2 * (around - 4.0 * band[y][x]);
        }
    }
    next
}

fn to_bytes(rows: &[Row]) -> Vec<u8> {
    rows.as_flattened().iter().flat_map(|heat| heat.to_le_bytes()).collect()
}

fn to_numbers(bytes: &[u8]) -> impl Iterator<Item = f64> {
    bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes)
}
