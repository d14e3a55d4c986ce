//! Counts what a domain did, in a file that is current even if the process dies.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::violation;

const EXTENSION: &str = "strict-counters";

/// What the provider did. "Device" stands for all three kinds of Level Zero memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes read from device memory.
    pub device_bytes_sent: u64,
    /// Bytes written to device memory.
    pub device_bytes_received: u64,
    /// Registrations made, of any memory.
    pub registrations: u64,
    /// Registrations not yet closed.
    pub live_registrations: u64,
    /// Registrations made of device memory.
    pub device_registrations: u64,
    /// Registrations of device memory not yet closed.
    pub live_device_registrations: u64,
    /// The most registrations of device memory that a domain had at once.
    pub peak_device_registrations: u64,
    /// Registrations refused.
    pub refusals: u64,
    /// Bytes written to memory of any kind.
    pub bytes_received: u64,
}

impl Counters {
    /// The sums over every domain, open or closed, that reports to `folder`.
    pub fn read(folder: &Path) -> io::Result<Self> {
        Self::read_nic(folder, "")
    }

    /// The same, over the domains whose names start with `nic`.
    pub fn read_nic(folder: &Path, nic: &str) -> io::Result<Self> {
        let mut total = Self::default();
        for entry in std::fs::read_dir(folder)? {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with(nic) && name.ends_with(EXTENSION) {
                let text = std::fs::read_to_string(path)?;
                for (line, (name, sum)) in text.lines().zip(total.fields()) {
                    let count = line.trim_start_matches(name).trim();
                    *sum += count.parse::<u64>().map_err(io::Error::other)?;
                }
            }
        }
        Ok(total)
    }

    fn fields(&mut self) -> [(&'static str, &mut u64); 9] {
        [
            ("device_bytes_sent", &mut self.device_bytes_sent),
            ("device_bytes_received", &mut self.device_bytes_received),
            ("registrations", &mut self.registrations),
            ("live_registrations", &mut self.live_registrations),
            ("device_registrations", &mut self.device_registrations),
            ("live_device_registrations", &mut self.live_device_registrations),
            ("peak_device_registrations", &mut self.peak_device_registrations),
            ("refusals", &mut self.refusals),
            ("bytes_received", &mut self.bytes_received),
        ]
    }
}

/// One domain's counters and their file.
pub(crate) struct Report {
    pub counters: Counters,
    file: Option<File>,
}

impl Report {
    pub fn new(folder: Option<&Path>, nic: &str) -> Self {
        let file = folder.map(|folder| {
            let path =
                folder.join(format!("{nic}.{:x}.{EXTENSION}", crate::sockets::unique_name()));
            File::create(&path).unwrap_or_else(|error| {
                violation(format!("cannot report to {}: {error}", folder.display()))
            })
        });
        Self { counters: Counters::default(), file }
    }

    pub fn update(&mut self, change: impl FnOnce(&mut Counters)) {
        change(&mut self.counters);
        if let Some(file) = &self.file {
            // Lines of fixed width overwrite the old ones, so the file is never seen empty.
            let lines = self.counters.fields().map(|(name, count)| format!("{name} {count:20}\n"));
            if let Err(error) = file.write_all_at(lines.concat().as_bytes(), 0) {
                violation(format!("cannot write the counters: {error}"));
            }
        }
    }
}
