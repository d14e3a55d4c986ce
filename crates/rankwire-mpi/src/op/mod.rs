//! Reduction operations: the predefined ones, and the program's.

use std::sync::OnceLock;
mod arithmetic;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[cfg_attr(target_arch = "aarch64", path = "quadruple.rs")]
mod long_double;
mod user;

use rankwire::collective::{Number, Op, Reducer};
use rankwire::window::raw::{Change, Rule, Update, update_by};

use self::user::UserOp;
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::datatype::{self, predefined, predefined::Class};
use crate::error::{Result, ensure, fail};
use crate::memory::Region;
use crate::registry::Registry;

pub static OPS: Registry<UserOp> = Registry::new("operation", ERR_OP, OP_NULL);

/// Combines packed elements into its second argument.
type Function = Box<dyn Fn(&[u8], &mut [u8]) + Send + Sync>;

const BUILT_IN: [(Handle, Op); 10] = [
    (SUM, Op::Sum),
    (PROD, Op::Product),
    (MIN, Op::Min),
    (MAX, Op::Max),
    (BAND, Op::BitAnd),
    (BOR, Op::BitOr),
    (BXOR, Op::BitXor),
    (LAND, Op::LogicalAnd),
    (LOR, Op::LogicalOr),
    (LXOR, Op::LogicalXor),
];

#[inline]
fn built_in(op: Handle) -> Option<Op> {
    BUILT_IN.iter().find(|row| row.0 == op).map(|row| row.1)
}

fn is_predefined(op: Handle) -> bool {
    built_in(op).is_some() || matches!(op, MINLOC | MAXLOC)
}

/// Whether the standard defines the operation on that class.
#[inline]
fn applies(op: Op, class: Class) -> bool {
    match (class, op) {
        (Class::Signed | Class::Unsigned, _) => true,
        (Class::Real | Class::LongDouble, _) => {
            matches!(op, Op::Sum | Op::Product | Op::Min | Op::Max)
        }
        (Class::Complex | Class::LongDoubleComplex, _) => matches!(op, Op::Sum | Op::Product),
        (Class::Logical, _) => matches!(op, Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor),
        (Class::Bytes, _) => matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor),
    }
}

/// rankwire's own reduction, which can run on a GPU.
#[inline(always)]
pub(crate) fn native(op: Handle, element: Handle) -> Option<Reducer<u8>> {
    #[inline(always)]
    fn on<T: Number>(op: Op) -> Reducer<u8> {
        Reducer::<T>::from(op).on_bytes()
    }
    let (op, (class, size)) = (built_in(op)?, predefined::basic(element)?);
    Some(match (class, size) {
        _ if !applies(op, class) => return None,
        (Class::Signed, 1) => on::<i8>(op),
        (Class::Signed, 2) => on::<i16>(op),
        (Class::Signed, 4) => on::<i32>(op),
        (Class::Signed, 8) => on::<i64>(op),
        (Class::Unsigned | Class::Logical | Class::Bytes, 1) => on::<u8>(op),
        (Class::Unsigned | Class::Logical, 2) => on::<u16>(op),
        (Class::Unsigned | Class::Logical, 4) => on::<u32>(op),
        (Class::Unsigned | Class::Logical, 8) => on::<u64>(op),
        (Class::Real, 2) => on::<half::f16>(op),
        (Class::Real, 4) => on::<f32>(op),
        (Class::Real, 8) => on::<f64>(op),
        (Class::Complex, 8) if op == Op::Sum => on::<f32>(op),
        (Class::Complex, 16) if op == Op::Sum => on::<f64>(op),
        _ => return None,
    })
}

/// The operation as a function on the host, the size of its elements, and whether it commutes.
fn on_host(op: Handle, handle: Handle) -> Result<(Function, i64, bool)> {
    let datatype = datatype::get(handle)?;
    if !is_predefined(op) {
        let (op, size) = (OPS.get(op)?, datatype.size.max(1));
        return Ok((op.on(handle, datatype), size, op.commutes));
    }
    let element = datatype.made_of.unwrap_or(DATATYPE_NULL);
    let function = match built_in(op) {
        Some(op) => predefined::basic(element)
            .filter(|it| applies(op, it.0))
            .and_then(|it| arithmetic::combine(op, it)),
        None => arithmetic::locate(op == MINLOC, element),
    };
    let function =
        function.ok_or_else(|| fail!(ERR_OP, "the operation is not defined on this datatype"))?;
    Ok((function, datatype::get(element)?.size, true))
}

#[inline(always)]
pub(crate) fn reducer(op: Handle, datatype: Handle) -> Result<Reducer<u8>> {
    native(op, datatype).map_or_else(|| any_reducer(op, datatype), Ok)
}

#[inline(never)]
pub(crate) fn any_reducer(op: Handle, datatype: Handle) -> Result<Reducer<u8>> {
    if let Some(reducer) = datatype::get(datatype)?.made_of.and_then(|element| native(op, element))
    {
        return Ok(reducer);
    }
    let (function, size, commutes) = on_host(op, datatype)?;
    let reducer = Reducer::from_slices(size as usize, function);
    Ok(if commutes { reducer.commutative() } else { reducer })
}

/// An operation's number for a window holds the operation's handle, and its element's above that.
const OP_BITS: u32 = 8;

pub fn check_for_windows(op: Handle) -> Result {
    let is_allowed = is_predefined(op) || matches!(op, REPLACE | NO_OP);
    ensure!(is_allowed, ERR_OP, "an accumulate takes only a predefined operation");
    Ok(())
}

/// What an accumulate does to a window's items of a datatype.
#[inline(always)]
pub fn update(op: Handle, datatype: Handle) -> Result<Update> {
    native(op, datatype).and_then(update_by).map_or_else(|| any_update(op, datatype), Ok)
}

/// What a predefined operation does to a basic datatype in a mapped window, if that is built in.
#[inline(always)]
pub fn change(op: Handle, datatype: Handle) -> Option<Change> {
    static KNOWN: [[OnceLock<Option<Change>>; 256]; 32] =
        [const { [const { OnceLock::new() }; 256] }; 32];
    let known = KNOWN.get(op.wrapping_sub(OP_NULL))?.get(datatype.wrapping_sub(DATATYPE_NULL))?;
    *known.get_or_init(move || built_in_rule(op, datatype).and_then(Change::of))
}

fn built_in_rule(op: Handle, datatype: Handle) -> Option<Rule> {
    match op {
        REPLACE => Some(Rule::Replace),
        NO_OP => Some(Rule::Keep),
        _ => native(op, datatype).and_then(update_by).map(|update| update.rule),
    }
}

#[inline(never)]
fn any_update(op: Handle, datatype: Handle) -> Result<Update> {
    check_for_windows(op)?;
    let made_of = datatype::get(datatype)?.made_of;
    // Copying needs no arithmetic, and other MPIs allow it on any type.
    let element = made_of.or(matches!(op, REPLACE | NO_OP).then_some(BYTE));
    let element = element.ok_or_else(|| {
        fail!(ERR_TYPE, "an accumulate's datatype must be made of one predefined type")
    })?;
    let rule = match built_in_rule(op, element) {
        Some(rule) => rule,
        None => on_host(op, element).map(|_| Rule::Combine((element << OP_BITS | op) as u32))?,
    };
    Ok(Update { rule, element: datatype::get(element)?.size as u16 })
}

/// The operation that [`update`] has given this number.
pub fn numbered(number: u32) -> Option<Reducer<u8>> {
    let (op, element) = (number as Handle % (1 << OP_BITS), number as Handle >> OP_BITS);
    is_predefined(op).then(|| any_reducer(op, element).ok())?
}

pub fn reduce_local(
    from: Ptr<u8>,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    op: Handle,
) -> Result {
    let (from, to) = (Region::new(from, count, datatype)?, Region::new(to, count, datatype)?);
    let (mut left, mut right) = (from.snapshot()?, to.snapshot()?);
    on_host(op, datatype)?.0(left.as_mut_slice(), right.as_mut_slice());
    to.write(&right)
}

pub fn op_create(function: Ptr<u8>, commutes: i32, new: Ptr<Handle>) -> Result {
    OPS.publish(UserOp::new(function, commutes != 0, false)?, new)
}

pub fn op_create_c(function: Ptr<u8>, commutes: i32, new: Ptr<Handle>) -> Result {
    OPS.publish(UserOp::new(function, commutes != 0, true)?, new)
}

pub fn op_commutative(op: Handle, flag: Ptr<i32>) -> Result {
    let commutes = !matches!(op, REPLACE | NO_OP) && (is_predefined(op) || OPS.get(op)?.commutes);
    flag.set(commutes.into())
}

pub fn op_free(op: Ptr<Handle>) -> Result {
    OPS.free(op).map(drop)
}
