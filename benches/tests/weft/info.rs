//! `weft info`.
