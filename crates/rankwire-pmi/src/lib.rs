//! Both ends of the PMI-1 start-up protocol for rankwire (internal).
