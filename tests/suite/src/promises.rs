//! What the types must refuse. Each refused program is the accepted one with a line changed.
//!
//! ```no_run
//! fn accepted(world: &rankwire::Communicator, gpu: rankwire::GpuBuffer<u8>) {
//!     let mut bytes = vec![0_u8; 8];
//!     world.scope(|scope| { scope.isend(&bytes, 1, 0); }).unwrap();
//!     world.scope(|scope| { scope.irecv(&mut bytes, 1, 0); }).unwrap();
//!     let request = world.irecv(bytes, 1, 0);
//!     let _: &[u8] = &gpu.to_vec().unwrap()[..];
//!     world.send(&gpu.slice(..).unwrap(), 1, 0).unwrap();
//! }
//! ```
//!
//! A buffer that a request owns cannot be touched:
//!
//! ```compile_fail,E0382
//! fn refused(world: &rankwire::Communicator, bytes: Vec<u8>) {
//!     let request = world.irecv(bytes, 1, 0);
//!     let _ = bytes[0];
//! }
//! ```
//!
//! A request, which may be forgotten, cannot borrow:
//!
//! ```compile_fail,E0597
//! fn refused(world: &rankwire::Communicator, mut bytes: Vec<u8>) {
//!     std::mem::forget(world.irecv(&mut bytes, 1, 0));
//! }
//! ```
//!
//! A buffer cannot be written while a scope sends it, nor read while a scope receives into it:
//!
//! ```compile_fail,E0502
//! fn refused(world: &rankwire::Communicator, mut bytes: Vec<u8>) {
//!     world.scope(|scope| { scope.isend(&bytes, 1, 0); bytes[0] = 1; }).unwrap();
//! }
//! ```
//!
//! ```compile_fail,E0502
//! fn refused(world: &rankwire::Communicator, mut bytes: Vec<u8>) {
//!     world.scope(|scope| { scope.irecv(&mut bytes, 1, 0); bytes[0] }).unwrap();
//! }
//! ```
//!
//! A scope cannot outlive a buffer:
//!
//! ```compile_fail,E0597
//! fn refused(world: &rankwire::Communicator) {
//!     world.scope(|scope| { let bytes = vec![0_u8; 8]; scope.isend(&bytes, 1, 0); }).unwrap();
//! }
//! ```
//!
//! Device memory is not a slice, whole or in part:
//!
//! ```compile_fail,E0608
//! fn refused(gpu: rankwire::GpuBuffer<u8>) {
//!     let _: &[u8] = &gpu[..];
//! }
//! ```
//!
//! ```compile_fail,E0308
//! fn refused(gpu: rankwire::GpuBuffer<u8>) {
//!     let _: &[u8] = &gpu.slice(..).unwrap();
//! }
//! ```
