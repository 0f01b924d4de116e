//! How ranks tell one reduction operator from another.

use std::fmt;

use super::wire_enum;

wire_enum! {
    /// An operator as ranks compare it. Custom operators cannot be told apart, so they count as equal.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub enum OperatorName {
        #[default]
        0 => Custom,
        1 => Sum,
        2 => Product,
        3 => Min,
        4 => Max,
        5 => BitAnd,
        6 => BitOr,
        7 => BitXor,
    }
}

impl fmt::Display for OperatorName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Custom => f.write_str("a custom operator"),
            builtin => write!(f, "{builtin:?}"),
        }
    }
}
