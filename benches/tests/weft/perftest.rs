//! Runs against stock perftest.
