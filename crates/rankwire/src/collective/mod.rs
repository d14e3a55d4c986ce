//! Operations that all ranks of a communicator call.

use rankwire_core::collective::barrier_rounds;
use rankwire_core::{Envelope, Pattern};

use crate::buffer::Lend;
use crate::p2p::{BLOCKING, Call};
use crate::request::Flight;
use crate::{Communicator, Result};

impl Communicator {
    /// Blocks until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        let context = &*self.context;
        let (communicator, nothing) = (context.id + 1, [0_u8; 0]);
        let mut entered = context.progress.enter();
        for (to, from) in barrier_rounds(self.rank(), self.size()) {
            let envelope = Envelope { communicator, peer: context.members.in_job(to)?, tag: 0 };
            let source = Some(context.members.in_job(from)?);
            let sent = entered.desk.send(envelope, nothing.lend()?, BLOCKING);
            Flight::new(context, Call::send(to, 0), sent).finish(context, &mut entered)?;
            let pattern = Pattern { communicator, source, tag: None };
            let heard = entered.desk.receive(pattern, nothing.lend()?);
            let call = Call::receive(from.into(), 0.into());
            Flight::new(context, call, heard).finish(context, &mut entered)?;
        }
        Ok(())
    }
}
