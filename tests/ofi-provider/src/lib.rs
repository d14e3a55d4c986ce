//! A strict libfabric provider with HMEM, for tests.
