//! One-sided operations, as the messages that carry them between hosts describe them.

use super::{OperatorName, wire_enum};

wire_enum! {
    /// What a request asks of a window. Its payload holds the operands.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Verb {
        /// The operand is a count of bytes.
        0 => Get,
        1 => Put,
        2 => Accumulate { operator: OperatorName },
        3 => FetchAdd,
        /// The operands are the word expected and the new one.
        4 => CompareAndSwap,
    }
}

wire_enum! {
    /// Why a request was not served.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Rejection {
        /// The rank's part of the window has only this many bytes.
        0 => OutOfBounds { len: usize },
        1 => NoWindow,
        /// The window does not allow this verb, or these operands.
        2 => Unsuitable,
    }
}
