//! Tables and lines on standard output, and progress on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{CellAlignment, Table};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Prints a line. Unlike `println!`, it does not panic on a closed pipe.
pub fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Prints one JSON object as a line.
pub fn json(value: &impl serde::Serialize) -> io::Result<()> {
    line(serde_json::to_string(value)?)
}

/// Prints a Markdown table whose columns after the first `labels` are numbers.
pub fn table(header: &[&str], labels: usize, rows: Vec<Vec<String>>) -> io::Result<()> {
    let mut table = Table::new();
    table.load_preset(comfy_table::presets::ASCII_MARKDOWN).set_header(header).add_rows(rows);
    table.column_iter_mut().skip(labels).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    line(table)
}

/// A bar that shows only on a terminal, and goes when dropped.
pub fn progress(len: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}").expect("a valid template");
    ProgressBar::new(len as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// A table's cell for a number that may be missing.
pub fn cell(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".to_owned(), |value| format!("{value:.decimals$}"))
}
