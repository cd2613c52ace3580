//! `weft plot`: a legend, and under it a panel for each figure.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::figure::{FIGURES, Figure, Unit, rounded, size_name};
use super::run::Run;
use crate::terminal::{printable, say};

const PANEL: (u32, u32) = (560, 340);
const LEGEND_LINE: u32 = 24;
const FONT: &str = "sans-serif";
const GRID: RGBColor = RGBColor(225, 225, 225);
/// The first seven stay apart for the colour-blind.
const COLOURS: [u32; 12] = [
    0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x000000, 0x999999, 0x882255,
    0x999933, 0x332288, 0x8c510a,
];
const EXAMPLES: &str = "Examples:
  weft plot before.json after.json -o runs.svg
  weft plot weft.json perftest_out.json --report_gbits > runs.svg";

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Draw runs side by side, as SVG
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Plot {
    /// Up to 12 files from --out_json, of weft or perftest
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Where to write [default: standard output, or plot.svg if that is a terminal]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Show bandwidth in Gbit/sec [default: if all runs did]
    #[arg(long = "report_gbits")]
    gbits: bool,
}

/// One figure, of the runs that have it.
struct Panel {
    title: String,
    unit: Unit,
    /// A run's place in the legend, and its value at each size.
    series: Vec<(usize, Vec<(u64, f64)>)>,
}

impl Plot {
    pub fn run(&self) -> Result<()> {
        let (count, most) = (self.files.len(), COLOURS.len());
        ensure!(count <= most, "{count} runs cannot be told apart in one plot; give up to {most}");
        let runs = self.files.iter().map(|path| Run::read(path)).collect::<Result<Vec<_>>>()?;
        let mut streams = runs.iter().filter(|run| !run.test.contains("_lat"));
        let svg = draw(&runs, self.gbits || streams.all(|run| run.gbits))?;
        let default = io::stdout().is_terminal().then_some(Path::new("plot.svg"));
        let Some(path) = self.output.as_deref().or(default).filter(|&it| it != Path::new("-"))
        else {
            return io::stdout()
                .write_all(svg.as_bytes())
                .context("cannot write to standard output");
        };
        // This also saves a run from `-o *.json`.
        let is_svg = path.extension().is_none_or(|it| it.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "the plot is SVG, so {path:?} is the wrong name; end it with .svg");
        std::fs::write(path, svg).with_context(|| format!("cannot write {path:?}"))?;
        say(format_args!("wrote {}", path.display()));
        Ok(())
    }
}

fn draw(runs: &[Run], gbits: bool) -> Result<String> {
    let panels = Vec::from_iter(FIGURES.iter().filter_map(|it| Panel::of(it, runs, gbits)));
    ensure!(!panels.is_empty(), "these runs have no figure that is drawn; use weft compare");
    let has_curves = panels.iter().any(Panel::has_curves);
    let most_bars = panels.iter().map(|it| it.series.len()).max().unwrap_or(1);
    let height = if has_curves { PANEL.1 } else { 90 + 36 * most_bars as u32 };
    let (rows, legend) = (panels.len().div_ceil(2), LEGEND_LINE * (runs.len() as u32 + 1));
    let mut svg = String::new();
    {
        let size = (2 * PANEL.0, legend + height * rows as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (top, rest) = page.split_vertically(legend);
        draw_legend(&top, runs)?;
        for (panel, area) in panels.iter().zip(rest.split_evenly((rows, 2))) {
            if panel.has_curves() {
                panel.draw_curves(&area)
            } else {
                panel.draw_bars(&area, most_bars)
            }?;
        }
        page.present()?;
    }
    Ok(svg)
}

fn draw_legend(area: &Area, runs: &[Run]) -> Result<()> {
    for (place, run) in runs.iter().enumerate() {
        let y = LEGEND_LINE as i32 * (place as i32 + 1);
        area.draw(&Rectangle::new([(24, y - 7), (46, y + 7)], colour(place).filled()))?;
        let size = run.sizes.keys().next().filter(|_| run.sizes.len() == 1);
        let size = size.map(|&it| format!(", size {}", size_name(it))).unwrap_or_default();
        // The end of a long path is what tells it from the others.
        let excess = run.name.chars().count().saturating_sub(64);
        let name = String::from_iter(run.name.chars().skip(excess));
        let cut = if excess > 0 { "…" } else { "" };
        let text = format!("{}: {cut}{name} ({}{size})", letter(place), run.summary());
        // plotters escapes markup, but not the characters that XML forbids.
        let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
        area.draw(&Text::new(text, (56, y), lettering(HPos::Left)))?;
    }
    Ok(())
}

impl Panel {
    fn of(figure: &Figure, runs: &[Run], gbits: bool) -> Option<Self> {
        let (unit, scale) = figure.unit.shown(gbits);
        let points = |run: &Run| {
            let point = |(&size, it): (&u64, &super::run::Figures)| {
                Some((size, it.get(figure.key)? / scale))
            };
            Vec::from_iter(run.sizes.iter().filter_map(point))
        };
        let series = runs.iter().map(points).enumerate().filter(|(_, it)| !it.is_empty());
        let better = if figure.unit.more_is_better() { "more" } else { "less" };
        let title = format!("{} [{unit}], {better} is better", figure.title?);
        Some(Self { title, unit: figure.unit, series: series.collect() })
            .filter(|it| !it.series.is_empty())
    }

    fn has_curves(&self) -> bool {
        self.series.iter().any(|(_, points)| points.len() > 1)
    }

    fn points(&self) -> impl Iterator<Item = (u64, f64)> {
        self.series.iter().flat_map(|(_, points)| points).copied()
    }

    /// The end of a linear axis.
    fn top(&self) -> f64 {
        self.points().map(|(_, value)| value).filter(|&it| it > 0.0).reduce(f64::max).unwrap_or(1.0)
    }

    fn frame<'a, 'b, 'c>(&self, area: &'a Area<'c>) -> ChartBuilder<'a, 'b, SVGBackend<'c>> {
        let mut frame = ChartBuilder::on(area);
        frame.caption(&self.title, (FONT, 20)).margin(14).margin_right(28);
        frame
    }

    /// Both axes are drawn as exponents, where they are logarithmic, so that ticks fall on whole powers.
    fn draw_curves(&self, area: &Area) -> Result<()> {
        let least = self.points().map(|(_, value)| value).fold(f64::MAX, f64::min);
        let is_log = least > 0.0 && matches!(self.unit, Unit::Microseconds | Unit::Mpps);
        let is_log = is_log && self.top() / least > 20.0;
        let across = |size: u64| (size.max(1) as f64).log2();
        let at = |&(size, value): &(u64, f64)| {
            (across(size), if is_log { value.log10() } else { value })
        };
        let sizes = || self.points().map(|(size, _)| across(size));
        let (left, right) = (sizes().fold(f64::MAX, f64::min), sizes().fold(0.0, f64::max));
        let (low, high) = (least.log10().floor(), self.top().log10().ceil());
        let values = if is_log { low..high } else { 0.0..self.top() * 1.05 };
        let mut chart = (self.frame(area).x_label_area_size(44).y_label_area_size(64))
            .build_cartesian_2d(left - 0.5..right + 0.5, values)?;
        let whole =
            |power: f64, name: String| if power.fract() == 0.0 { name } else { String::new() };
        (chart.configure_mesh().max_light_lines(0).bold_line_style(GRID).label_style((FONT, 15)))
            .x_desc("Message size [bytes]")
            .x_labels(13.min((right - left) as usize + 2))
            .x_label_formatter(&|&power| whole(power, size_name(power.exp2() as u64)))
            .y_labels(if is_log { (high - low) as usize + 2 } else { 8 })
            .y_label_formatter(&|&it| {
                if is_log { whole(it, tick(10f64.powf(it))) } else { tick(it) }
            })
            .draw()?;
        for (place, points) in &self.series {
            let (colour, radius) = (colour(*place), if points.len() > 1 { 3 } else { 6 });
            chart.draw_series(LineSeries::new(points.iter().map(at), colour.stroke_width(2)))?;
            chart.draw_series(
                points.iter().map(|it| Circle::new(at(it), radius, colour.filled())),
            )?;
        }
        Ok(())
    }

    /// With room for `most` of them, so that all panels' bars are equally thick.
    fn draw_bars(&self, area: &Area, most: usize) -> Result<()> {
        let mut chart = (self.frame(area).x_label_area_size(26).margin_left(48))
            .build_cartesian_2d(0.0..self.top() * 1.2, -(most as f64)..0.0)?;
        (chart.configure_mesh().max_light_lines(0).bold_line_style(GRID).label_style((FONT, 15)))
            .disable_y_mesh()
            .x_labels(7)
            .x_label_formatter(&|&value| tick(value))
            .draw()?;
        for (row, (place, points)) in self.series.iter().enumerate() {
            let (y, value) = (-0.5 - row as f64, points[0].1);
            let bar = Rectangle::new([(0.0, y + 0.35), (value, y - 0.35)], colour(*place).filled());
            chart.plotting_area().draw(&bar)?;
            let label = |x, text: String, shift, side| {
                EmptyElement::at((x, y)) + Text::new(text, (shift, 0), lettering(side))
            };
            chart.plotting_area().draw(&label(0.0, letter(*place).into(), -8, HPos::Right))?;
            chart.plotting_area().draw(&label(value, rounded(value), 6, HPos::Left))?;
        }
        Ok(())
    }
}

fn lettering(side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, 17)).pos(Pos::new(side, VPos::Center))
}

fn tick(value: f64) -> String {
    let text = rounded(value);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

fn colour(place: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[place].to_be_bytes();
    RGBColor(red, green, blue)
}

fn letter(place: usize) -> char {
    char::from(b'A' + place as u8)
}
