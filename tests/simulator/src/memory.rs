//! Simulated memory, which knows who may touch it and remembers who did.

use rankwire_core::Route;

/// Names the region that a span lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionId(pub usize);

pub type Span = rankwire_core::Span<RegionId>;
pub type Buffer = rankwire_core::Buffer<RegionId>;
pub type Strided = rankwire_core::Strided<RegionId>;

/// Memory that the CPU must not touch is lent at this address, where nothing is mapped.
const UNMAPPED: usize = 1 << 60;

/// What has been done with a region.
#[derive(Clone, Copy, Debug, Default)]
pub struct History {
    pub was_copied: bool,
    pub copy_failed: bool,
    pub was_refused: bool,
    pub was_in_fragments: bool,
    pub offer_route: Option<Route>,
    /// The bytes that have landed in a hollow region.
    pub landed: usize,
}

pub struct Region {
    span: Span,
    /// The bytes, and a span of them. A hollow region has none, so that it can be of any length.
    backing: Option<(Vec<u8>, Span)>,
    /// Whether an engine may use it now.
    pub is_lent: bool,
    pub is_staging: bool,
    pub history: History,
}

/// Stands for the host memory that an engine's user allocates for itself.
pub const UNTRACKED: RegionId = RegionId(usize::MAX);

pub struct Memory {
    regions: Vec<Region>,
    untracked: Region,
}

impl Default for Memory {
    fn default() -> Self {
        let (span, history) = (Span::empty(UNTRACKED), History::default());
        Self {
            regions: Vec::new(),
            untracked: Region { span, backing: None, is_lent: true, is_staging: false, history },
        }
    }
}

impl Memory {
    pub fn allocate(&mut self, len: usize, is_device: bool, is_hollow: bool) -> Span {
        let id = RegionId(self.regions.len());
        let backing = (!is_hollow).then(|| {
            let mut bytes = vec![0; len];
            // SAFETY: the region keeps the bytes until the job ends, and only spans touch them.
            let span = unsafe { Span::new(bytes.as_mut_ptr().expose_provenance(), len, false, id) };
            (bytes, span)
        });
        let span = match &backing {
            Some((_, span)) if !is_device => *span,
            // SAFETY: the CPU is kept from device spans, and a hollow one is never small enough
            // to be sent by it. If it were, it would fault.
            _ => unsafe { Span::new(UNMAPPED, len, is_device, id) },
        };
        let history = History::default();
        self.regions.push(Region { span, backing, is_lent: false, is_staging: false, history });
        span
    }

    pub fn region(&mut self, span: Span) -> &mut Region {
        self.regions.get_mut(span.attributes().0).unwrap_or(&mut self.untracked)
    }

    /// The region of a span that an engine is using.
    pub fn lent(&mut self, span: Span) -> &mut Region {
        let region = self.region(span);
        assert!(region.is_lent, "{span:?} is used behind its gate or after its report");
        region
    }

    /// The span that a peer has described.
    pub fn find(&self, region: RegionId, address: usize, len: usize) -> Span {
        if region == UNTRACKED {
            // SAFETY: its owner has lent it, and said where it lies.
            return unsafe { Span::new(address, len, false, region) };
        }
        let whole = self.regions[region.0].span;
        whole.part(address - whole.address(), len)
    }

    fn offset(&self, span: Span) -> usize {
        span.address() - self.regions[span.attributes().0].span.address()
    }

    /// The bytes behind a span, unless it is hollow.
    pub fn backing(&self, span: Span) -> Option<Span> {
        if *span.attributes() == UNTRACKED {
            return Some(span);
        }
        let (_, backing) = self.regions[span.attributes().0].backing.as_ref()?;
        Some(backing.part(self.offset(span), span.len()))
    }

    /// Copies the first `len` packed bytes of one shape to another.
    pub fn copy_strided(&mut self, to: Strided, from: Strided, len: usize) {
        let mut done = 0;
        while done < len {
            let step =
                (len - done).min(to.block - done % to.block).min(from.block - done % from.block);
            let part =
                |it: Strided| it.span.part(done / it.block * it.stride + done % it.block, step);
            self.copy(part(to), part(from));
            done += step;
        }
    }

    /// Copies a fragment as a transport does, which packs and unpacks only what has a layout.
    pub fn copy_fragment(&mut self, to: &Buffer, from: &Buffer) {
        if let (Some(to), Some(from)) = (to.contiguous(), from.contiguous()) {
            return self.copy(to, from);
        }
        self.lent(to.memory());
        self.lent(from.memory());
        let mut packed = vec![0; from.len()];
        from.pack(0, &mut packed);
        to.unpack(0, &packed);
    }

    /// Copies as hardware does. A hollow range is stood in for by its offset.
    pub fn copy(&mut self, to: Span, from: Span) {
        if from.is_empty() {
            return;
        }
        self.lent(to);
        self.lent(from);
        let source = match (self.backing(to), self.backing(from)) {
            (Some(to), Some(from)) => return to.write(from.bytes()),
            (Some(to), None) => return to.write(&self.offset(from).to_ne_bytes()),
            (None, Some(from)) => usize::from_ne_bytes(*from.bytes().first_chunk().unwrap()),
            (None, None) => self.offset(from),
        };
        assert_eq!(self.offset(to), source, "bytes land in the wrong place");
        self.region(to).history.landed += from.len();
    }
}
