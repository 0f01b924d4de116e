//! The names of scopes, kept for as long as a handle or an operation could be asked for one.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Protocol;
use crate::wire::ScopeId;

/// So many names are never worth a sweep.
const FEW: usize = 1024;

#[derive(Default)]
pub struct ScopeNames {
    names: FxHashMap<ScopeId, Arc<str>>,
    /// How many more may be added before the next sweep. That keeps its cost constant for each.
    room: usize,
}

impl Protocol {
    /// Knows `scope` by that name while a clone of the result lives, and while an operation in the scope does.
    pub fn name_scope(&mut self, scope: ScopeId, name: &str) -> Arc<str> {
        if let Some(known) = self.scope_names.names.get(&scope) {
            return known.clone();
        }
        if self.scope_names.room == 0 {
            let in_use: FxHashSet<_> =
                self.pending().flat_map(|(_, pending)| [pending.scope, pending.scope.reverse()]).collect();
            self.scope_names.names.retain(|scope, name| Arc::strong_count(name) > 1 || in_use.contains(scope));
            self.scope_names.room = FEW.max(self.scope_names.names.len()).max(self.operations.capacity());
        }
        self.scope_names.room -= 1;
        // A copy, since scopes that shared one would keep each other from the sweep.
        let name = Arc::<str>::from(name);
        self.scope_names.names.insert(scope, name.clone());
        name
    }

    pub(super) fn scope_name(&self, scope: ScopeId) -> Option<&str> {
        let names = &self.scope_names.names;
        names.get(&scope).or_else(|| names.get(&scope.reverse())).map(|name| &**name)
    }
}
