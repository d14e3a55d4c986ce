//! Chooses a route for one end of a message. Pure: weighing a route leaves no trace.

use crate::{Limits, Reason, Route};

/// The route that one end of a message took, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The route.
    pub route: Route,
    /// Whether the bytes passed through host staging at this end.
    pub staged: bool,
    /// Why.
    pub reason: Reason,
}

const SMALL: &str = "small message";

impl Limits {
    /// The largest fragment of a staged message, given the size of a staging chunk.
    #[inline]
    pub(crate) fn staged_fragment(&self, chunk: usize) -> usize {
        self.bulk.min(self.staged_bulk).min(chunk)
    }

    /// The route of a message that fits a packet.
    #[inline]
    pub(crate) fn small_route(&self, len: usize) -> Route {
        match self.one_node {
            true => Route::Ring,
            false if len <= self.inject => Route::Inject,
            false => Route::Eager,
        }
    }
}

impl Path {
    /// The path of a host message that went in one packet.
    #[inline]
    pub const fn small(route: Route) -> Self {
        Self { route, staged: false, reason: Reason(SMALL) }
    }

    /// The route that always works for a large message.
    pub(crate) fn staged(reason: Reason) -> Self {
        Self { route: Route::Staged, staged: true, reason }
    }

    /// The path of a message that an offer moved.
    #[inline]
    pub const fn offered(route: Route) -> Self {
        let reason = match route {
            Route::Ipc => "the peer is on this node and a GPU can reach both buffers",
            Route::Bounce => "neither buffer can be exported to the other process",
            _ => "large host message to a peer on this node",
        };
        Self { route, staged: false, reason: Reason(reason) }
    }
}

/// What to try for one end of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The route on which to offer the buffer first, if any.
    pub offer: Option<Route>,
    /// The path without an offer, or after one is declined.
    pub path: Path,
}

/// Plans `len` bytes over a transport with these `limits`. `hmem_allowed` is the user's setting.
#[inline(always)]
pub fn plan(len: usize, is_device: bool, limits: &Limits, hmem_allowed: bool) -> Plan {
    let staged = is_device && len > 0;
    let offer = match (limits.one_node && len > 0, staged) {
        (true, true) => Some(Route::Ipc),
        (true, false) if len >= limits.offer_from => Some(Route::Cooperative),
        _ => None,
    };
    let (route, reason) = if len <= limits.eager {
        let packed = "small GPU message, packed through host memory";
        (limits.small_route(len), if staged { packed } else { SMALL })
    } else {
        match (staged, limits.one_node) {
            (false, true) => {
                (Route::Ring, "a ring is faster than a cross-process copy at this size")
            }
            (false, false) => (Route::Direct, "large host message"),
            (true, true) => (Route::Staged, "shared-memory rings take only host memory"),
            (true, false) if !hmem_allowed => (Route::Staged, "RANKWIRE_HMEM is 0"),
            (true, false) if !limits.hmem => (Route::Staged, "the provider takes only host memory"),
            (true, false) => (Route::Direct, "the provider takes GPU memory"),
        }
    };
    let path = Path { route, staged: staged && route != Route::Direct, reason: Reason(reason) };
    Plan { offer, path }
}

impl Plan {
    /// This plan, for a buffer of `len` bytes that has a layout. `is_offerable` says that it is
    /// simply strided device memory, and `is_taken` that the transport would pack it.
    pub(crate) fn laid_out(
        self,
        len: usize,
        limits: &Limits,
        is_offerable: bool,
        is_taken: bool,
    ) -> Self {
        let path = match self.path {
            path if len <= limits.eager || path.staged => path,
            path if is_taken => Path { reason: Reason("the layout is packed into a ring"), ..path },
            _ => Path::staged(Reason("the layout is packed chunk by chunk")),
        };
        Self { offer: self.offer.filter(|_| is_offerable), path }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(one_node: bool, hmem: bool) -> Limits {
        Limits {
            inject: 64,
            eager: 4096,
            bulk: 1 << 30,
            staged_bulk: 1 << 30,
            hmem,
            one_node,
            offer_from: 8192,
            mapped_offer_from: 8192,
            access_from: usize::MAX,
            access_below: usize::MAX,
            coalesces: false,
        }
    }

    #[test]
    fn every_row_of_the_table_has_its_route() {
        use Route::*;
        let sizes = [0, 1, 64, 65, 4096, 4097, 8191, 8192];
        let small_then = |large| [Inject, Inject, Inject, Eager, Eager, large, large, large];
        for (hmem, allowed) in [(false, false), (false, true), (true, false), (true, true)] {
            let large_device = if hmem && allowed { Direct } else { Staged };
            let table = [
                (false, false, small_then(Direct)),
                (false, true, small_then(large_device)),
                (true, false, [Ring; 8]),
                (true, true, [Ring, Ring, Ring, Ring, Ring, Staged, Staged, Staged]),
            ];
            for (one_node, is_device, routes) in table {
                for (len, route) in sizes.into_iter().zip(routes) {
                    let Plan { offer, path } =
                        plan(len, is_device, &limits(one_node, hmem), allowed);
                    assert_eq!(path.route, route, "{len} {one_node} {is_device} {hmem} {allowed}");
                    assert_eq!(path.staged, is_device && len > 0 && route != Direct);
                    let offered = one_node && if is_device { len > 0 } else { len >= 8192 };
                    assert_eq!(offer, offered.then_some(if is_device { Ipc } else { Cooperative }));
                }
            }
        }
    }
}
