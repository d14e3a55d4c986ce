//! Launching the kernel of `kernels/reduce.cu`.

use std::ffi::CStr;

use rankwire_core::Fault;

use super::module::Program;
use super::{Signal, THREADS, launch};
use crate::backend::Reduction;
use crate::cuda::api::{Api, Status};

const BYTES_PER_BLOCK: usize = 16 * THREADS as usize;
/// Enough to fill any GPU several times over. Each then takes several turns.
const MOST_BLOCKS: usize = 4096;

#[repr(C)]
struct Parameter {
    signal: Signal,
    operands: [usize; 3],
    len: usize,
    element: u32,
    operation: u32,
}

pub(in crate::cuda) struct ReduceKernel(usize);

impl Program for ReduceKernel {
    const PTX: &str = concat!(include_str!("../../../kernels/reduce.ptx"), "\0");

    fn new(function: impl Fn(&CStr) -> Result<usize, Fault>) -> Result<Self, Fault> {
        function(c"reduce").map(Self)
    }
}

impl ReduceKernel {
    /// # Safety
    /// The context is current, and the kernel reaches the operands and the flag until it ends.
    pub unsafe fn launch(
        &self,
        (api, stream): (&Api, usize),
        reduction: &Reduction,
        signal: Signal,
    ) -> Status {
        let &Reduction { to, left, right, len, element, operation } = reduction;
        let (element, operation) = (element as u32, operation as u32);
        let parameter = Parameter { signal, operands: [to, left, right], len, element, operation };
        let blocks = len.div_ceil(BYTES_PER_BLOCK).min(MOST_BLOCKS) as u32;
        // SAFETY: the parameter has the kernel's layout, and the caller vouches for the rest.
        unsafe { launch(api, self.0, blocks, &parameter, stream) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Element, Operation};

    #[test]
    fn the_parameter_has_the_size_that_the_ptx_declares() {
        assert!(ReduceKernel::PTX.contains(&format!("reduce_param_0[{}]", size_of::<Parameter>())));
    }

    #[test]
    fn the_source_numbers_elements_and_operations_as_we_do() {
        let source = include_str!("../../../kernels/reduce.cu");
        for names in [format!("{:?}", Element::ALL), format!("{:?}", Operation::ALL)] {
            assert!(source.contains(&format!("{{ {} }}", names.trim_matches(['[', ']']))));
        }
        assert!(Element::ALL.iter().zip(0..).all(|(&element, number)| element as u32 == number));
        assert!(Operation::ALL.iter().zip(0..).all(|(&each, number)| each as u32 == number));
    }
}
