//! Runs work that blocks, such as a transfer to a disk, on a thread and as a request.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rankwire_core::{RequestId, Route};

use crate::communicator::Context;
use crate::progress::abort_on_panic;
use crate::progress::{Activity, Step, Worker};
use crate::request::Held;
use crate::{Error, ErrorKind, Request, Result, Status};

type Job = Box<dyn FnOnce() + Send>;

/// Does jobs in the order in which they came. Its thread starts with the first, and ends with it.
#[derive(Default)]
pub(crate) struct Queue(Mutex<Option<(Sender<Job>, Arc<Ending>)>>);

/// Both are set under the rank's lock.
#[derive(Default)]
struct Ending {
    request: OnceLock<RequestId>,
    moved: OnceLock<Result<usize>>,
}

/// The request of a job. While it lasts, its buffer stays and the rank cannot finalize.
struct Awaited(Arc<Ending>);

impl Activity for Awaited {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        self.0.request.get_or_init(|| worker.advancing.expect("it is being advanced"));
        let status = |len| Status::small(0, 0, len, Route::Direct);
        self.0.moved.get().map_or(Step::Parked, |it| Step::Done(it.clone().map(status)))
    }
}

pub(crate) fn no_thread(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Limit, format!("cannot start a thread: {error}; raise `ulimit -u`"))
}

pub(crate) fn thread() -> std::thread::Builder {
    std::thread::Builder::new().name("rankwire-job".into())
}

impl Queue {
    /// The request's status has the number of bytes that `work` gives.
    pub fn start<B: Send>(
        &self,
        context: &Arc<Context>,
        held: Held<B>,
        work: impl FnOnce() -> Result<usize> + Send + 'static,
    ) -> Request<B> {
        let mut queue = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let jobs = match queue.take() {
            Some((jobs, _)) => jobs,
            None => {
                let (jobs, waiting) = mpsc::channel::<Job>();
                match thread().spawn(|| abort_on_panic(|| waiting.into_iter().for_each(|it| it())))
                {
                    Ok(_) => jobs,
                    Err(error) => return Request::failed(held, no_thread(error)),
                }
            }
        };
        let (ending, progress) = (Arc::<Ending>::default(), Arc::clone(&context.progress));
        let request = Request::start(held, context, Box::new(Awaited(Arc::clone(&ending))));
        let (jobs, _) = queue.insert((jobs, Arc::clone(&ending)));
        let job = move || {
            let moved = work();
            let mut entered = progress.enter();
            ending.moved.get_or_init(|| moved);
            ending.request.get().into_iter().for_each(|&id| entered.worker.engine.resume(id));
            entered.poll();
        };
        jobs.send(Box::new(job)).expect("the thread lives as long as its queue");
        request
    }

    /// Makes progress until every job so far is done.
    pub fn drain(&self, context: &Context) {
        let queue = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let last = queue.as_ref().map(|(_, last)| Arc::clone(last));
        drop(queue);
        if let Some(last) = last.filter(|it| it.moved.get().is_none()) {
            context.progress.enter().wait(|_| last.moved.get().map(drop).into());
        }
    }
}
