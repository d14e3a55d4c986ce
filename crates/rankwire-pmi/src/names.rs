//! The name service of PMI-1, by which ranks publish ports under names. It does no I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The whole table is copied for each request, so it must stay small.
const MOST_NAMES: usize = 1024;

/// The longest name, and the longest port. Both fit in one line, at two digits for a byte.
pub(crate) const LENGTH_LIMIT: usize = 1536;

/// What a rank asks of the name service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum NameRequest {
    Publish { name: String, port: String },
    Lookup { name: String },
    Unpublish { name: String },
}

/// The names that a job, and the jobs that it spawns, have published.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Names(BTreeMap<String, String>);

impl Names {
    /// Carries out a request, and returns the line to send to the rank.
    pub fn serve(&mut self, request: NameRequest) -> Vec<u8> {
        let reply = match request {
            NameRequest::Publish { name, .. } if self.0.contains_key(&name) => {
                "publish_result rc=1 msg=name_in_use".into()
            }
            NameRequest::Publish { .. } if self.0.len() >= MOST_NAMES => {
                format!("publish_result rc=2 msg=more_than_{MOST_NAMES}_names")
            }
            NameRequest::Publish { name, port } => {
                self.0.insert(name, port);
                "publish_result rc=0".into()
            }
            NameRequest::Lookup { name } => match self.0.get(&name) {
                Some(port) => format!("lookup_result rc=0 port={port}"),
                None => "lookup_result rc=1 msg=name_not_found".into(),
            },
            NameRequest::Unpublish { name } => match self.0.remove(&name) {
                Some(_) => "unpublish_result rc=0".into(),
                None => "unpublish_result rc=1 msg=name_not_found".into(),
            },
        };
        format!("cmd={reply}\n").into()
    }
}
