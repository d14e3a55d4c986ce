//! What the keeper tells the user while the job runs. A slow reader of stderr must not hold it up.

use std::sync::mpsc;

use tokio::task::{JoinHandle, spawn_blocking};

/// A thread that prints lines in the order they were posted.
pub struct Notices {
    lines: mpsc::Sender<String>,
    printer: JoinHandle<()>,
}

impl Notices {
    pub fn start() -> Notices {
        let (lines, posted) = mpsc::channel::<String>();
        Notices {
            lines,
            printer: spawn_blocking(move || posted.iter().for_each(|it| super::say(&it))),
        }
    }

    pub fn post(&self, line: String) {
        let _ = self.lines.send(line);
    }

    /// Waits until all are printed.
    pub async fn finish(self) {
        drop(self.lines);
        let _ = self.printer.await;
    }
}
