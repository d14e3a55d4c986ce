//! The tools interface: its start and end, its categories, and what its two kinds of variable share.
//!
//! Its errors are bare codes that reach no handler, and any pointer for a result may be null.

pub mod control;
pub mod events;
pub mod performance;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::abi::*;
use crate::args::Ptr;
use crate::error::{Result, ensure, fail};

/// How many calls of `MPI_T_init_thread` have not been undone.
static USERS: AtomicUsize = AtomicUsize::new(0);

/// The first holds every control variable, and the second every performance variable.
const CATEGORIES: [(&str, &str); 2] = [
    ("settings", "The RANKWIRE_ variables, as they would be typed."),
    ("routes", "The messages and bytes that this rank has moved by each route."),
];

fn started() -> Result {
    ensure!(USERS.load(SeqCst) > 0, T_ERR_NOT_INITIALIZED, "call MPI_T_init_thread first");
    Ok(())
}

fn tell<T: Copy>(place: Ptr<T>, value: T) {
    _ = place.set(value);
}

/// Writes as much of a text as fits, and how much room all of it needs.
fn tell_text(text: &str, place: Ptr<u8>, room: Ptr<i32>) {
    if let Ok(given @ 1..) = room.get() {
        _ = place.set_text(text.as_bytes(), given);
    }
    tell(room, text.len() as i32 + 1);
}

/// For a result that the call has no use without.
fn give<T: Copy>(place: Ptr<T>, value: T) -> Result {
    place.set(value).map_err(|_| fail!(T_ERR_INVALID, "a pointer argument is null"))
}

/// Programs ignore the error of an interface that has not been started, and loop over the count.
fn give_count(place: Ptr<i32>, count: i32) -> Result {
    tell(place, 0);
    started().and_then(|()| give(place, count))
}

fn nth<T>(mut all: impl Iterator<Item = T>, index: i32) -> Result<T> {
    started()?;
    all.nth(index as usize).ok_or_else(|| fail!(T_ERR_INVALID_INDEX, "there is no index {index}"))
}

/// Gives the index of the first of `all` that has a name.
fn find<T>(
    mut all: impl Iterator<Item = T>,
    name: Ptr<u8>,
    has_name: impl Fn(T, &[u8]) -> bool,
    index: Ptr<i32>,
) -> Result {
    started()?;
    let name = name.text().map_err(|_| fail!(T_ERR_INVALID, "the name is null"))?;
    let found = all.position(|it| has_name(it, &name));
    give(index, found.ok_or_else(|| fail!(T_ERR_INVALID_NAME, "there is no such name"))? as i32)
}

pub fn t_init_thread(required: i32, provided: Ptr<i32>) -> Result {
    tell(provided, crate::environment::level_for(required));
    USERS.fetch_add(1, SeqCst);
    Ok(())
}

pub fn t_finalize() -> Result {
    USERS.fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1)).map(drop).or_else(|_| started())
}

/// The numbers of control variables and of performance variables in a category.
fn members(category: i32) -> Result<[i32; 2]> {
    nth([[control::count(), 0], [0, performance::count()]].into_iter(), category)
}

fn list(count: i32, room: i32, indices: Ptr<i32>) -> Result {
    (0..count.min(room)).try_for_each(|index| give(indices.at(index as usize), index))
}

pub fn t_category_get_num(count: Ptr<i32>) -> Result {
    give_count(count, CATEGORIES.len() as i32)
}

/// They never change.
pub fn t_category_changed(update: Ptr<i32>) -> Result {
    started().and_then(|()| give(update, 0))
}

pub fn t_category_get_index(name: Ptr<u8>, index: Ptr<i32>) -> Result {
    find(CATEGORIES.iter(), name, |it, name| it.0.as_bytes() == name, index)
}

pub fn t_category_get_info(
    index: i32,
    name: Ptr<u8>,
    name_room: Ptr<i32>,
    description: Ptr<u8>,
    description_room: Ptr<i32>,
    controls: Ptr<i32>,
    counters: Ptr<i32>,
    categories: Ptr<i32>,
) -> Result {
    let (category, counts) = (nth(CATEGORIES.iter(), index)?, members(index)?);
    tell_text(category.0, name, name_room);
    tell_text(category.1, description, description_room);
    tell(controls, counts[0]);
    tell(counters, counts[1]);
    tell(categories, 0);
    Ok(())
}

pub fn t_category_get_cvars(category: i32, room: i32, indices: Ptr<i32>) -> Result {
    list(members(category)?[0], room, indices)
}

pub fn t_category_get_pvars(category: i32, room: i32, indices: Ptr<i32>) -> Result {
    list(members(category)?[1], room, indices)
}

/// None holds another, or an event.
pub fn t_category_get_categories(category: i32, _room: i32, _indices: Ptr<i32>) -> Result {
    members(category).map(drop)
}

pub use t_category_get_categories as t_category_get_events;

pub fn t_category_get_num_events(category: i32, count: Ptr<i32>) -> Result {
    members(category).and_then(|_| give(count, 0))
}
