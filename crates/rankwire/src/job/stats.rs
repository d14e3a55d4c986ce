//! What a rank says of its traffic when it finalizes.

use rankwire_core::{Route, Stats};

use super::warn;

pub(super) fn report(rank: usize, stats: &Stats, is_wanted: bool) {
    if stats.unreceived > 0 {
        tracing::warn!("rank {rank} finalized with {} messages unreceived", stats.unreceived);
    }
    if !is_wanted {
        return;
    }
    for (verb, tally) in [("sent", &stats.sent), ("received", &stats.received)] {
        for (&route, staged) in Route::ALL.iter().flat_map(|route| [(route, false), (route, true)])
        {
            let traffic = tally.of(route, staged);
            let packed = if staged && route != Route::Staged { " (packed)" } else { "" };
            if traffic.messages > 0 {
                let (messages, bytes) = (traffic.messages, traffic.bytes);
                warn(&format!(
                    "rank {rank} {verb} {route}{packed}: {messages} messages, {bytes} bytes"
                ));
            }
        }
    }
    for (reason, count) in &stats.refusals {
        warn(&format!("rank {rank} took a slower route {count} times: {reason}"));
    }
}
