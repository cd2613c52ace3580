//! `weft survey`.
