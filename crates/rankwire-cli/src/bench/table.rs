//! Prints the benchmark's rows as they come: as CSV, or as a table that shows progress.

use std::io::{self, Write};

use super::{Flags, Test, name_of};

pub struct Table {
    memory: String,
    style: Style,
    rows: usize,
    begun: usize,
}

#[derive(PartialEq, Eq)]
enum Style {
    Silent,
    Csv,
    Readable,
}

impl Table {
    pub fn new(flags: &Flags, rows: usize, prints: bool) -> Self {
        let style = match (prints, flags.csv) {
            (false, _) => Style::Silent,
            (true, true) => Style::Csv,
            (true, false) => Style::Readable,
        };
        Self { memory: name_of(flags.memory), style, rows, begun: 0 }
    }

    /// Shows what is being measured.
    pub fn begin(&mut self, test: Test, bytes: usize) -> io::Result<()> {
        self.begun += 1;
        if self.style != Style::Readable {
            return Ok(());
        }
        let mut out = io::stdout().lock();
        if self.begun == 1 {
            writeln!(out, "{} memory, median of 5 rounds", self.memory)?;
        }
        let size = match (test, bytes) {
            (Test::Match, pending) => format!("{pending} pending"),
            (_, ..0x400) => format!("{bytes} B"),
            (_, ..0x10_0000) => format!("{} KiB", bytes >> 10),
            _ => format!("{} MiB", bytes >> 20),
        };
        write!(out, "{:>2}/{}  {:<10}{size:>14}", self.begun, self.rows, name_of(test))?;
        out.flush()
    }

    pub fn row(&self, test: Test, bytes: usize, value: f64, unit: &str) -> io::Result<()> {
        // Four significant digits.
        let places = (3.0 - value.log10().floor()).clamp(0.0, 9.0) as usize;
        let (test, memory) = (name_of(test), &self.memory);
        match self.style {
            Style::Silent => Ok(()),
            Style::Csv => writeln!(io::stdout(), "{test},{memory},{bytes},{value:.places$},{unit}"),
            Style::Readable => writeln!(io::stdout(), "{value:>11.places$} {unit}"),
        }
    }
}
