//! The program again, as an example target: unlike a binary target, that shares the tests' compiled
//! dependencies. `make test-dist` links it statically.

include!("../../src/main.rs");
