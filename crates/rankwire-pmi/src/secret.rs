//! The random bytes by which the ranks of one job know each other.

use std::{fmt, io};

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

/// A job's secret. `Debug` does not show it.
#[derive(Clone, Copy)]
pub struct Secret(pub(crate) [u8; 32]);

impl Secret {
    /// Draws a new one from the kernel.
    pub fn random() -> io::Result<Secret> {
        let mut bytes = [0; 32];
        // The kernel never cuts a request of this size short.
        retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
        Ok(Secret(bytes))
    }

    /// The secret itself.
    pub fn bytes(self) -> [u8; 32] {
        self.0
    }

    pub(crate) fn from_hex(digits: &str) -> Option<Secret> {
        hex::FromHex::from_hex(digits).ok().map(Secret)
    }

    pub(crate) fn to_hex(self) -> String {
        hex::encode(self.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Secret(..)")
    }
}
