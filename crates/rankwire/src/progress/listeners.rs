//! Who is to hear of what happens under the lock: tasks, sleeping threads, and orphaned buffers.

use std::cell::Cell;
use std::sync::Arc;
use std::task::Waker;

use rankwire_core::RequestId;
use rustc_hash::FxHashMap;

use super::sleep::Bell;

pub(super) enum Listener {
    Task(Waker),
    /// The buffer of a request that was dropped.
    Orphan(Box<dyn Send>),
}

/// What must not be done under the lock.
#[derive(Default)]
pub(super) struct Chores {
    bells: Vec<Arc<Bell>>,
    tasks: Vec<Waker>,
    litter: Vec<Box<dyn Send>>,
    errands: Vec<Box<dyn FnOnce() + Send>>,
}

thread_local! {
    /// Emptied lists, kept so that waking a sleeper allocates nothing.
    static SPARE_CHORES: Cell<Option<Box<Chores>>> = const { Cell::new(None) };
}

impl Chores {
    pub fn run(mut self: Box<Self>) {
        self.bells.drain(..).for_each(|bell| bell.ring());
        self.tasks.drain(..).for_each(Waker::wake);
        self.litter.clear();
        self.errands.drain(..).for_each(|errand| errand());
        let _ = SPARE_CHORES.try_with(|spare| spare.set(Some(self)));
    }
}

#[derive(Default)]
pub(super) struct Listeners {
    by_request: FxHashMap<RequestId, Listener>,
    sleepers: Vec<Arc<Bell>>,
    chores: Option<Box<Chores>>,
    /// Set whenever one of the three above is not empty.
    are_any: bool,
    /// Whether anything has happened that sleepers should look at.
    pub is_disturbed: bool,
}

impl Listeners {
    /// Whether a task, a sleeper or a chore may depend on what the lock's holder does.
    #[inline(always)]
    pub fn are_any(&self) -> bool {
        self.are_any
    }

    pub fn is_orphan(&self, id: RequestId) -> bool {
        matches!(self.by_request.get(&id), Some(Listener::Orphan(_)))
    }

    pub fn has_sleepers(&self) -> bool {
        !self.sleepers.is_empty()
    }

    /// Rings the other sleepers, if need be, before this one is among them.
    pub fn add_sleeper(&mut self, bell: &Arc<Bell>) {
        self.ring_if_disturbed();
        self.sleepers.push(Arc::clone(bell));
        self.are_any = true;
    }

    pub fn remove_sleeper(&mut self, bell: &Arc<Bell>) {
        self.sleepers.retain(|other| !Arc::ptr_eq(other, bell));
    }

    pub fn listen(&mut self, id: RequestId, listener: Listener) {
        self.are_any = true;
        if let Some(Listener::Task(replaced)) = self.by_request.insert(id, listener) {
            // The last waker of a task drops it, and it may own requests.
            self.drop_later(Box::new(replaced));
        }
    }

    /// Passes on the end of a request. Returns whether it was an orphan's, which nobody will take.
    pub fn tell(&mut self, id: RequestId) -> bool {
        match self.by_request.remove(&id) {
            None => {}
            Some(Listener::Task(task)) => self.chores().tasks.push(task),
            Some(Listener::Orphan(buffer)) => {
                self.drop_later(buffer);
                return true;
            }
        }
        false
    }

    /// Drops a value once the lock has been released.
    pub fn drop_later(&mut self, value: Box<dyn Send>) {
        self.chores().litter.push(value);
    }

    pub fn run_later(&mut self, errands: &mut super::Errands) {
        self.chores().errands.append(&mut errands.0);
    }

    fn chores(&mut self) -> &mut Chores {
        self.are_any = true;
        let spare = || SPARE_CHORES.try_with(Cell::take).ok().flatten().unwrap_or_default();
        self.chores.get_or_insert_with(spare)
    }

    fn ring_if_disturbed(&mut self) {
        if std::mem::take(&mut self.is_disturbed) && self.has_sleepers() {
            let mut sleepers = std::mem::take(&mut self.sleepers);
            self.chores().bells.append(&mut sleepers);
            self.sleepers = sleepers;
        }
    }

    pub fn has_chores(&mut self) -> bool {
        self.ring_if_disturbed();
        self.chores.is_some()
    }

    pub fn take_chores(&mut self) -> Option<Box<Chores>> {
        self.ring_if_disturbed();
        self.are_any = !self.by_request.is_empty() || self.has_sleepers();
        self.chores.take()
    }
}
