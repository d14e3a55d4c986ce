//! Makes the shm provider safe for ranks that share a process.
//!
//! Given the name of an endpoint in its own process, the provider borrows that endpoint's mapping
//! in place of making one. In 2.6 it then skips part of the set-up and crashes on the first long
//! reply. And in every version, closing one endpoint unmaps memory that the others still read.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::link::Link;

pub(crate) const SCHEME: &[u8] = b"fi_shm://";

/// The links of a job's ranks in this process that have ended. They close with the last one.
type Ended = Mutex<Vec<Link>>;

/// The jobs with siblings, by the name of their first. It mirrors a global list of the provider's.
static JOBS: Mutex<Vec<(Vec<u8>, Weak<Ended>)>> = Mutex::new(Vec::new());

/// Whether two names, `fi_shm://PID:UID:INDEX`, belong to one process.
pub(crate) fn share_a_process(a: &[u8], b: &[u8]) -> bool {
    fn process(name: &[u8]) -> Option<&[u8]> {
        name.strip_prefix(SCHEME)?.split(|&byte| byte == b':').next()
    }
    process(a).is_some() && process(a) == process(b)
}

/// Another spelling of a sibling's name, which the provider opens like that of a stranger.
pub(crate) fn alias(name: &[u8]) -> Vec<u8> {
    [SCHEME, b"/", &name[SCHEME.len()..]].concat()
}

/// Owns a link, and keeps it open for as long as a sibling may read from it.
///
/// The provider writes to a rank's buffers only in that rank's own calls, so a link that nobody
/// calls any more has let go of them.
pub(crate) struct OwnedLink {
    link: ManuallyDrop<Link>,
    ended: Option<Arc<Ended>>,
}

impl OwnedLink {
    /// `first_sibling` is the least name of the job's ranks in this process, if it has several.
    pub fn new(link: Link, first_sibling: Option<&[u8]>) -> Self {
        let ended = first_sibling.map(|name| {
            let mut jobs = JOBS.lock().unwrap_or_else(PoisonError::into_inner);
            jobs.retain(|(_, ended)| ended.strong_count() > 0);
            let known =
                jobs.iter().filter(|(first, _)| first == name).find_map(|it| it.1.upgrade());
            known.unwrap_or_else(|| {
                let ended = Arc::default();
                jobs.push((name.to_vec(), Arc::downgrade(&ended)));
                ended
            })
        });
        Self { link: ManuallyDrop::new(link), ended }
    }
}

impl Deref for OwnedLink {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

impl DerefMut for OwnedLink {
    fn deref_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

impl Drop for OwnedLink {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let link = unsafe { ManuallyDrop::take(&mut self.link) };
        if let Some(ended) = &self.ended {
            ended.lock().unwrap_or_else(PoisonError::into_inner).push(link);
        }
    }
}
