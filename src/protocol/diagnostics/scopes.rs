//! The names of scopes, kept for as long as a handle or an operation could be asked for one.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{View, report::pending};
use crate::{protocol::ops::Ops, wire::ScopeId};

/// So many names are never worth a sweep.
const FEW: usize = 1024;

#[derive(Default)]
pub struct ScopeNames {
    names: FxHashMap<ScopeId, Arc<str>>,
    /// How many more may be added before the next sweep. That keeps its cost constant for each.
    room: usize,
}

impl ScopeNames {
    /// Knows `scope` by that name while a clone of the result lives, and while an operation in the scope does.
    pub fn add(&mut self, ops: &Ops, view: View, scope: ScopeId, name: &str) -> Arc<str> {
        if let Some(known) = self.names.get(&scope) {
            return known.clone();
        }
        if self.room == 0 {
            let in_use = FxHashSet::from_iter(pending(ops, view).flat_map(|it| [it.scope, it.scope.reverse()]));
            self.names.retain(|scope, name| Arc::strong_count(name) > 1 || in_use.contains(scope));
            self.room = FEW.max(self.names.len()).max(ops.capacity());
        }
        self.room -= 1;
        // A copy, since scopes that shared one would keep each other from the sweep.
        self.names.entry(scope).or_insert(name.into()).clone()
    }

    /// Whether the program has a handle to this scope.
    pub fn is_held(&self, scope: ScopeId) -> bool {
        self.names.get(&scope).is_some_and(|name| Arc::strong_count(name) > 1)
    }

    pub(super) fn get(&self, scope: ScopeId) -> Option<&str> {
        self.names.get(&scope).or_else(|| self.names.get(&scope.reverse())).map(|name| &**name)
    }
}
