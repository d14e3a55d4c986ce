//! The books of a coherent buffer: which copy holds which version. It touches no memory or driver.

use super::Access;

/// Names a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Site {
    Host,
    Gpu { context: usize, device: usize },
}

/// What must happen before a copy can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    Nothing,
    CopyFrom(Site),
}

/// Questions take `&self`. The other methods record what has already happened to the bytes.
#[derive(Debug, Default)]
pub(super) struct Versions {
    newest: u64,
    /// The copies that hold a whole version.
    held: Vec<(Site, u64)>,
    transfers: u64,
}

impl Versions {
    pub fn newest(&self) -> u64 {
        self.newest
    }

    pub fn transfers(&self) -> u64 {
        self.transfers
    }

    pub fn is_current(&self, site: Site) -> bool {
        self.held.contains(&(site, self.newest))
    }

    /// A current copy: of the preferred sort, if there is one.
    pub fn source(&self, prefers_host: bool) -> Option<Site> {
        let current = self.held.iter().filter(|(_, version)| *version == self.newest);
        current.map(|&(site, _)| site).min_by_key(|&site| (site == Site::Host) != prefers_host)
    }

    /// `None` if the access needs the data, and no copy has it.
    pub fn need(&self, site: Site, access: Access) -> Option<Need> {
        if access == Access::Overwrite || self.is_current(site) {
            return Some(Need::Nothing);
        }
        // The host's copy has no kernels to wait for.
        self.source(true).map(Need::CopyFrom)
    }

    /// The newest version has arrived at a site.
    pub fn copied_to(&mut self, site: Site) {
        self.transfers += 1;
        self.hold_newest(site);
    }

    /// A site holds a version that no other has.
    pub fn written(&mut self, site: Site) {
        self.newest += 1;
        self.hold_newest(site);
    }

    /// A site may hold parts of several versions.
    pub fn spoiled(&mut self, site: Site) {
        self.held.retain(|&(holder, _)| holder != site);
    }

    fn hold_newest(&mut self, site: Site) {
        self.spoiled(site);
        self.held.push((site, self.newest));
    }
}
