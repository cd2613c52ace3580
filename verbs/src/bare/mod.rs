//! Queue pairs with none of Weftline's protocol, for talking to other programs.
