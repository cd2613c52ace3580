//! `weft plot` and `weft compare`.
