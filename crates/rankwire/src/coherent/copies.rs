//! The memory of a coherent buffer's copies, and transfers between them. It knows no versions.

use std::sync::Arc;

use bytemuck::Pod;
use gpu_attr::Attributes;
use rankwire_core::{Copier, Token};

use super::Place;
use super::versions::Site;
use crate::buffer::{Lend, LendMut, Loan};
use crate::{Device, Error, ErrorKind, GpuBuffer, Result, Stream};

/// Once made, a copy stays at its address until all are dropped.
pub(super) struct Copies<T> {
    len: usize,
    /// Empty until it is needed.
    host: Vec<T>,
    gpus: Vec<GpuCopy<T>>,
}

struct GpuCopy<T> {
    device: Device,
    /// Never cloned. Unlike a `Box`, it may move while views borrow the buffer.
    buffer: Arc<GpuBuffer<T>>,
    stream: Option<Stream>,
}

impl<T: Pod> Copies<T> {
    pub fn new(len: usize, host: Vec<T>) -> Self {
        Self { len, host, gpus: Vec::new() }
    }

    /// Makes a place's copy, unless it exists. The methods that take a [`Site`] need that.
    pub fn allocate(&mut self, place: Place<'_>) -> Result<()> {
        match place {
            Place::Host if self.host.len() < self.len => {
                self.host = bytemuck::try_zeroed_vec(self.len).map_err(|()| {
                    let bytes = self.len * size_of::<T>();
                    Error::new(ErrorKind::Limit, format!("the host has no room for {bytes} bytes"))
                })?;
            }
            Place::Device(device) if self.find(place.site()).is_none() => {
                let buffer = Arc::new(device.alloc(self.len)?);
                self.gpus.push(GpuCopy { device: device.clone(), buffer, stream: None });
            }
            _ => {}
        }
        Ok(())
    }

    pub fn set_stream(&mut self, device: &Device, stream: Stream) -> Result<()> {
        let place = Place::Device(device);
        if let Some(index) = self.find(place.site()) {
            let earlier = self.gpus[index].stream.as_ref();
            earlier.map_or_else(|| device.synchronize(), Stream::synchronize)?;
        }
        self.allocate(place)?;
        self.gpu_mut(place.site()).set_stream(&stream)?;
        let index = self.index(place.site());
        self.gpus[index].stream = Some(stream);
        Ok(())
    }

    pub fn host(&self) -> &[T] {
        &self.host
    }

    pub fn host_mut(&mut self) -> &mut [T] {
        &mut self.host
    }

    pub fn gpu(&self, site: Site) -> &GpuBuffer<T> {
        &self.gpus[self.index(site)].buffer
    }

    pub fn gpu_mut(&mut self, site: Site) -> &mut GpuBuffer<T> {
        let index = self.index(site);
        Arc::get_mut(&mut self.gpus[index].buffer).expect("the buffer is never shared")
    }

    /// Lends a copy, after the kernels that use it.
    pub fn lend(&self, site: Site) -> Result<Loan> {
        self.await_unnamed_streams(site)?;
        if site == Site::Host { self.host.lend() } else { self.gpu(site).lend() }
    }

    /// As [`Self::lend`], to be written.
    pub fn lend_mut(&mut self, site: Site) -> Result<Loan> {
        self.await_unnamed_streams(site)?;
        if site == Site::Host { self.host.lend_mut() } else { self.gpu_mut(site).lend_mut() }
    }

    /// Copies one copy over another, and waits for that.
    pub fn transfer(&mut self, to: Site, from: Site) -> Result<()> {
        if to != Site::Host && from != Site::Host {
            return between_gpus(self.lend_mut(to)?, self.lend(from)?);
        }
        let gpu = if to == Site::Host { from } else { to };
        self.await_unnamed_streams(gpu)?;
        let index = self.index(gpu);
        let buffer = &mut self.gpus[index].buffer;
        if to == Site::Host {
            buffer.read(0, &mut self.host)
        } else {
            Arc::get_mut(buffer).expect("the buffer is never shared").write(0, &self.host)
        }
    }

    /// A buffer with a stream waits for it by itself.
    fn await_unnamed_streams(&self, site: Site) -> Result<()> {
        match self.find(site).map(|index| &self.gpus[index]) {
            Some(GpuCopy { device, stream: None, .. }) => device.synchronize(),
            _ => Ok(()),
        }
    }

    fn find(&self, site: Site) -> Option<usize> {
        self.gpus.iter().position(|copy| Place::Device(&copy.device).site() == site)
    }

    fn index(&self, site: Site) -> usize {
        self.find(site).expect("the copy was allocated")
    }
}

fn between_gpus(to: Loan, from: Loan) -> Result<()> {
    let spans = [*to.span(), *from.span()];
    for mut gate in [to.gate, from.gate].into_iter().flatten() {
        while !gate.is_open().map_err(Error::of_fault)? {
            std::thread::yield_now();
        }
    }
    let (mut copier, mut ended) = (gpu_mem::Copies::new(), Vec::new());
    Copier::<Attributes>::copy(&mut copier, spans[0], spans[1], Token(0));
    loop {
        copier.flush();
        copier.poll(&mut ended);
        match ended.pop() {
            Some((_, outcome)) => return outcome.map_err(Error::of_fault),
            None => std::thread::yield_now(),
        }
    }
}
