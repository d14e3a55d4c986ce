//! Calls the program's reduction functions on packed elements.

use std::ffi::c_void;

use super::Function;
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::datatype::{Datatype, Type};
use crate::error::{Result, fail};

#[derive(Clone, Copy)]
pub struct UserOp {
    function: unsafe extern "C" fn(*const u8, *mut u8, *mut c_void, *mut Handle),
    is_large: bool,
    pub commutes: bool,
}

impl UserOp {
    pub(super) fn new(function: Ptr<u8>, commutes: bool, is_large: bool) -> Result<Self> {
        // SAFETY: both kinds of user function have this shape.
        let function =
            unsafe { function.callback() }.ok_or_else(|| fail!(ERR_ARG, "the function is null"))?;
        Ok(Self { function, is_large, commutes })
    }

    pub(super) fn on(self, handle: Handle, datatype: Type) -> Function {
        let size = datatype.size.max(1) as usize;
        // Items with gaps are laid out a few at a time, which bounds the memory.
        let most = if datatype.is_dense_for(2) {
            i32::MAX as u64
        } else {
            (1 << 20) / datatype.extent.unsigned_abs().max(1)
        };
        let step = size.saturating_mul(most.max(1) as usize);
        Box::new(move |left, right| {
            for (left, right) in left.chunks(step).zip(right.chunks_mut(step)) {
                self.combine(handle, &datatype, left, right);
            }
        })
    }

    fn combine(self, mut handle: Handle, datatype: &Datatype, left: &[u8], right: &mut [u8]) {
        let count = left.len() as i64 / datatype.size;
        let mut call = |left: &[u8], right: &mut [u8], origin: i64| {
            let (mut wide, mut narrow, origin) = (count, count as i32, origin as isize);
            let len = if self.is_large { (&raw mut wide).cast() } else { (&raw mut narrow).cast() };
            let (left, right) =
                (left.as_ptr().wrapping_offset(origin), right.as_mut_ptr().wrapping_offset(origin));
            // SAFETY: both buffers hold `count` items, laid out as the datatype says.
            unsafe { (self.function)(left, right, len, &mut handle) }
        };
        if datatype.is_dense_for(2) {
            return call(left, right, -datatype.true_lb);
        }
        // Functions copy whole structs, so there is room for the padding at both ends.
        let (reach, margin) = ((count - 1) * datatype.extent, datatype.extent.abs());
        let origin = ((margin - datatype.true_lb - reach.min(0)) | 15) + 1;
        let len =
            (origin + datatype.true_lb + datatype.true_extent + reach.max(0) + margin) as usize;
        let (mut runs, mut packed) = (Vec::new(), 0);
        let Ok(()) = datatype.runs(origin, count, &mut |start, len| {
            runs.push((start as usize..(start + len) as usize, packed..packed + len as usize));
            packed += len as usize;
            Ok::<_, std::convert::Infallible>(())
        });
        let [left, mut result] = [left, right].map(|packed| {
            let mut laid_out = vec![0; len];
            runs.iter()
                .for_each(|(to, from)| laid_out[to.clone()].copy_from_slice(&packed[from.clone()]));
            laid_out
        });
        call(&left, &mut result, origin);
        runs.into_iter().for_each(|(from, to)| right[to].copy_from_slice(&result[from]));
    }
}
