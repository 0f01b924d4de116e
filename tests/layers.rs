//! The imports in `src/` run one way: between its folders, within some of them, and between the layers of `protocol`.
//! It only reads the source files.
//!
//! An import is any path from `crate`, `super`, `self` or a child module, in a `use` or in code. It counts against
//! every module that it passes through on the way to the name's definition, so a re-export hides nothing.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs,
    path::Path,
};

/// Which of its sibling folders each folder of `protocol` may import.
const PROTOCOL: &[(&str, &[&str])] = &[
    ("ops", &[]),
    ("matching", &["ops"]),
    ("channel", &["ops"]),
    ("membership", &["ops"]),
    ("groups", &["ops", "matching", "channel", "membership"]),
    ("epochs", &["ops", "membership"]),
    ("rma", &["ops", "matching", "channel"]),
    ("rpc", &["ops", "matching", "channel"]),
    ("diagnostics", &["ops", "matching", "channel", "membership", "groups", "epochs", "rma", "rpc"]),
];

/// The files of `protocol` that any of its folders may import.
const OPEN_TO_ALL: &[&str] = &["lists", "per_rank"];

/// Within these, no file or folder is on a cycle. A `mod.rs` counts as one more sibling of its children.
const ACYCLIC_WITHIN: &[&str] = &["bootstrap", "memory", "op"];

/// The names from the crate's root to a module or an item.
type Name = Vec<String>;

#[derive(Default)]
struct Module {
    is_folder: bool,
    /// Every path that it names, from the root.
    paths: Vec<Name>,
    /// What each name that it has from a `use` stands for.
    aliases: BTreeMap<String, Name>,
    /// The modules whose every name it uses, and every word of its own, which is how those names are recognised.
    globs: Vec<Name>,
    words: BTreeSet<String>,
    definitions: BTreeSet<String>,
}

struct Crate(BTreeMap<Name, Module>);

/// Words and punctuation, without comments and literals.
fn tokens(mut text: &str) -> Vec<&str> {
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let past =
        |text: &str, from: usize, end: &str| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
    let mut found = Vec::new();
    while let Some(first) = text.chars().next() {
        let raw = text.trim_start_matches(['b', 'c']).strip_prefix('r').map(|rest| rest.trim_start_matches('#'));
        let (len, is_kept) = match first {
            '/' if text.starts_with("//") => (past(text, 2, "\n"), false),
            '/' if text.starts_with("/*") => (past(text, 2, "*/"), false),
            _ if let Some(rest) = raw.filter(|rest| rest.starts_with('"')) => {
                let quote = text.len() - rest.len();
                (past(text, quote + 1, &format!("\"{}", text[..quote].trim_start_matches(is_word))), false)
            }
            '"' => {
                let mut is_escaped = true;
                let end = text.find(|letter| {
                    let ends = letter == '"' && !is_escaped;
                    is_escaped = letter == '\\' && !is_escaped;
                    ends
                });
                (end.expect("a string ends") + 1, false)
            }
            '\'' if text.starts_with("'\\") => (past(text, 3, "'"), false),
            '\'' if text.chars().nth(2) == Some('\'') => (past(text, 1, "'"), false),
            ':' if text.starts_with("::") => (2, true),
            _ if is_word(first) => (text.find(|letter| !is_word(letter)).unwrap_or(text.len()), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        found.extend(is_kept.then_some(&text[..len]));
        text = &text[len..];
    }
    found
}

/// How many tokens the first item, field or statement takes. It ends early at a bracket that it did not open.
fn item_len(tokens: &[&str]) -> usize {
    let (mut depth, mut is_item) = (0, false);
    for (index, &token) in tokens.iter().enumerate() {
        match token {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" if depth == 0 => return index,
            ")" | "]" | "}" => depth -= 1,
            // Its generics may hold commas.
            "fn" | "impl" | "struct" | "enum" | "trait" | "type" | "const" | "static" | "let" if depth == 0 => {
                is_item = true
            }
            _ => {}
        }
        if depth == 0 && (token == ";" || token == "}" || token == "," && !is_item) {
            return index + 1;
        }
    }
    tokens.len()
}

/// Leaves out whatever is built only for tests or fuzzing.
fn without_tests<'a>(mut tokens: &[&'a str]) -> Vec<&'a str> {
    let mut kept = Vec::new();
    while let [first, rest @ ..] = tokens {
        let conditions: [&[&str]; 4] =
            [&["test"], &["doctest"], &["all", "(", "test"], &["any", "(", "test", ",", "fuzzing", ")"]];
        let condition = tokens.strip_prefix(&["#", "[", "cfg", "("]).unwrap_or_default();
        if conditions.iter().any(|only_tests| condition.starts_with(only_tests)) {
            tokens = &tokens[item_len(tokens)..];
        } else {
            kept.push(*first);
            tokens = rest;
        }
    }
    kept
}

/// Takes a path or a tree of them from the front, and lists each with the name that a `use` would give it.
fn take_tree(tokens: &mut &[&str], mut path: Name, found: &mut Vec<(Name, String)>) {
    loop {
        match **tokens {
            ["{", ..] => {
                while tokens.split_off_first().is_some_and(|&token| token != "}") {
                    if tokens[0] != "}" {
                        take_tree(tokens, path.clone(), found);
                    }
                }
                return;
            }
            [segment, "::", ..] => {
                path.push(segment.into());
                *tokens = &tokens[2..];
            }
            [segment, ..] => {
                path.extend((segment != "self").then(|| segment.into()));
                let (alias, len) =
                    if let [_, "as", alias, ..] = **tokens { (Some(alias.into()), 3) } else { (None, 1) };
                *tokens = &tokens[len..];
                let alias = alias.or(path.last().cloned()).unwrap_or_default();
                return found.push((path, alias));
            }
            [] => return,
        }
    }
}

fn child(parent: &[String], name: &str) -> Name {
    [parent, &[name.into()]].concat()
}

impl Crate {
    fn read(source: &dyn Fn(&str) -> Option<String>) -> Self {
        let mut this = Self(BTreeMap::new());
        this.add(Vec::new(), &without_tests(&tokens(&source("lib.rs").unwrap())), source);
        this
    }

    fn add(&mut self, name: Name, mut code: &[&str], source: &dyn Fn(&str) -> Option<String>) {
        let (mut module, mut found, mut previous) = (Module::default(), Vec::new(), "");
        while let [first, rest @ ..] = code {
            let mut paths = Vec::new();
            match *code {
                ["mod", inner, ";", ..] => {
                    let path = child(&name, inner).join("/");
                    let text = source(&format!("{path}.rs")).or_else(|| source(&format!("{path}/mod.rs")));
                    self.add(child(&name, inner), &without_tests(&tokens(&text.expect(&path))), source);
                    (module.is_folder, code) = (true, &code[3..]);
                }
                ["mod", inner, "{", ..] => {
                    self.add(child(&name, inner), &code[3..item_len(code)], source);
                    code = &code[item_len(code)..];
                }
                // A visibility imports nothing.
                ["pub", "(", "in", ..] => code = &code[3 + item_len(&code[3..])..],
                [_, "::", ..] if previous != "::" => take_tree(&mut code, Vec::new(), &mut paths),
                ["fn" | "struct" | "enum" | "trait" | "type" | "const" | "static", defined, ..] => {
                    module.definitions.insert(defined.into());
                    code = rest;
                }
                _ => code = rest,
            }
            found.extend(paths.into_iter().map(|(path, alias)| (path, (previous == "use").then_some(alias))));
            module.words.insert((*first).into());
            previous = first;
        }
        for (path, alias) in found {
            let mut whole = name.clone();
            for segment in path {
                match &*segment {
                    "crate" => whole.clear(),
                    "super" => drop(whole.pop()),
                    "self" => {}
                    _ => whole.push(segment),
                }
            }
            if whole.pop_if(|last| last == "*").is_some() {
                module.globs.push(whole);
            } else {
                module.aliases.extend(alias.map(|alias| (alias, whole.clone())));
                module.paths.push(whole);
            }
        }
        module.is_folder |= source(&format!("{}/mod.rs", name.join("/"))).is_some();
        self.0.insert(name, module);
    }

    /// Lists `path` as each re-export on the way spells it, ending with its definition.
    fn follow(&self, path: &[String], steps: &mut Vec<Name>) {
        if steps.iter().any(|step| step == path) {
            return;
        }
        steps.push(path.into());
        let depth = self.module_of(path).len();
        let (module, Some(item)) = (&self.0[&path[..depth]], path.get(depth)) else { return };
        // In `use name::name`, the first is another crate.
        if let Some(target) = module.aliases.get(item).filter(|target| !target.starts_with(&path[..=depth])) {
            self.follow(&[target, &path[depth + 1..]].concat(), steps);
        } else if let Some(glob) = module.globs.iter().find(|glob| self.offers(glob, item)) {
            self.follow(&[glob, &path[depth..]].concat(), steps);
        }
    }

    fn offers(&self, module: &[String], item: &str) -> bool {
        let has = |found: &Module| found.aliases.contains_key(item) || found.definitions.contains(item);
        self.0.get(module).is_some_and(has) || self.0.contains_key(&child(module, item))
    }

    fn module_of<'a>(&self, path: &'a [String]) -> &'a [String] {
        (0..=path.len()).rev().map(|len| &path[..len]).find(|prefix| self.0.contains_key(*prefix)).unwrap()
    }

    /// Each module with each path that it imports, and whether that is where the name is defined.
    fn imports(&self) -> Vec<(&Name, Name, bool)> {
        let mut imports = Vec::new();
        for (name, module) in &self.0 {
            let by_glob = module.globs.iter().flat_map(|glob| {
                module.words.iter().filter(|word| self.offers(glob, word)).map(|word| child(glob, word))
            });
            for path in module.paths.iter().cloned().chain(by_glob) {
                let mut steps = Vec::new();
                self.follow(&path, &mut steps);
                let last = steps.len() - 1;
                imports.extend(steps.into_iter().enumerate().map(|(index, step)| (name, step, index == last)));
            }
        }
        imports
    }

    /// For each module that lies on a cycle among its siblings and must not, the imports of a shortest one.
    fn cycles(&self) -> Vec<String> {
        let mut edges = BTreeMap::<Name, BTreeMap<Name, String>>::new();
        for (from, path, is_definition) in self.imports() {
            let to = self.module_of(&path);
            let shared = from.iter().zip(to).take_while(|(one, other)| one == other).count();
            let [source, target] = [from, to].map(|name| name[..name.len().min(shared + 1)].to_vec());
            let parent_counts = shared > 0 && ACYCLIC_WITHIN.contains(&&*from[0]) && is_definition && path != to;
            if source != target && (source.len() == target.len() || parent_counts) {
                let example = format!("{} imports {}", from.join("::"), path.join("::"));
                edges.entry(source).or_default().entry(target).or_insert(example);
            }
        }
        let cycle_through = |start: &Name| {
            let (mut seen, mut frontier) =
                (BTreeSet::new(), VecDeque::from([(start, format!("{}:", start.join("::")))]));
            while let Some((node, trail)) = frontier.pop_front() {
                // The edges of a folder's own `mod.rs` belong to the level below.
                let level =
                    edges.get(node).into_iter().flatten().filter(|(next, _)| next.len().max(node.len()) == start.len());
                for (next, example) in level {
                    let trail = format!("{trail}\n    {example}");
                    if next == start {
                        return Some(trail);
                    }
                    frontier.extend(seen.insert(next).then_some((next, trail)));
                }
            }
            None
        };
        let is_checked = |name: &&Name| match &name[..] {
            [_] => self.0[*name].is_folder,
            [top, ..] => ACYCLIC_WITHIN.contains(&&**top),
            [] => false,
        };
        edges.keys().filter(is_checked).filter_map(cycle_through).collect()
    }

    fn breaches_in_protocol(&self) -> BTreeSet<String> {
        let is_folder = |name: &str| self.0.get(&child(&["protocol".into()], name)).is_some_and(|it| it.is_folder);
        let row = |folder: &str| PROTOCOL.iter().find(|(name, _)| *name == folder).map(|(_, allowed)| *allowed);
        let missing = PROTOCOL.iter().filter(|(folder, _)| !is_folder(folder));
        let mut breaches = BTreeSet::from_iter(missing.map(|(folder, _)| format!("protocol/{folder}/ is missing")));
        for name in self.0.keys() {
            if let [top, folder] = &name[..]
                && top == "protocol"
                && is_folder(folder)
                && row(folder).is_none()
            {
                breaches.insert(format!("protocol/{folder}/ is not in the table"));
            }
        }
        for (from, path, is_definition) in self.imports() {
            let ([from_top, folder, ..], [to_top, rest @ ..]) = (&from[..], self.module_of(&path)) else { continue };
            let Some(allowed) = row(folder).filter(|_| from_top == "protocol" && to_top == "protocol") else {
                continue;
            };
            let is_allowed = match rest.first() {
                Some(other) => other == folder || allowed.contains(&&**other) || OPEN_TO_ALL.contains(&&**other),
                // What `mod.rs` only re-exports is judged where it is defined.
                None => !is_definition || path.len() == 1,
            };
            if !is_allowed {
                breaches.insert(format!("{} imports {}", from.join("::"), path.join("::")));
            }
        }
        breaches
    }
}

fn this_crate() -> Crate {
    Crate::read(&|file| fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(file)).ok())
}

fn crate_of(files: &[(&str, &str)]) -> Crate {
    Crate::read(&|wanted| files.iter().find(|(name, _)| *name == wanted).map(|(_, text)| (*text).into()))
}

#[test]
fn imports_form_no_cycle() {
    let cycles = this_crate().cycles();
    assert!(cycles.is_empty(), "\n{}", cycles.join("\n"));
}

#[test]
fn the_folders_of_protocol_import_only_what_their_table_allows() {
    let breaches = Vec::from_iter(this_crate().breaches_in_protocol());
    assert!(breaches.is_empty(), "\n{}", breaches.join("\n"));
}

#[test]
fn a_cycle_is_found_however_it_is_spelled_unless_only_tests_or_comments_close_it() {
    for (code, closes) in [
        ("use crate::a::inner::A;", true),
        ("use super::{Other, a::{self as renamed}};", true),
        ("fn f() { crate::Exported::new('\"'); }", true),
        ("use super::*; fn f(_: Exported) {}", true),
        ("mod nested { use super::super::Exported; }", true),
        ("#[cfg(test)] fn f<T, U>() {} use crate::Exported;", true),
        ("use super::*; fn f(_: Other) {}", false),
        ("/// [`crate::a`]\nconst TEXT: [&str; 2] = [\"\\\" crate::a\", r#\"\" crate::a\"#];", false),
        ("#[cfg(test)] mod tests { use crate::a; } #[cfg(test)] use crate::{a::inner, Exported};", false),
    ] {
        let lib = "mod a; mod b; pub use self::a::{inner::A as Exported}; struct Other;";
        let files =
            [("lib.rs", lib), ("a/mod.rs", "pub mod inner;"), ("a/inner.rs", "use crate::b::B;"), ("b.rs", code)];
        assert_eq!(!crate_of(&files).cycles().is_empty(), closes, "{code}");
    }
}

#[test]
fn a_cycle_between_files_is_found_in_the_folders_that_allow_none() {
    for (folder, code, closes) in [
        ("memory", "use super::a::A;", true),
        ("memory", "use super::Parent;", true),
        ("memory", "", false),
        ("other", "use super::a::A;", false),
    ] {
        let [lib, parent, a, b] =
            [format!("mod {folder};"), format!("{folder}/mod.rs"), format!("{folder}/a.rs"), format!("{folder}/b.rs")];
        let declarations = "mod a; mod b; struct Parent(a::A);";
        let files = [("lib.rs", &*lib), (&parent, declarations), (&a, "struct A(super::b::B);"), (&b, code)];
        assert_eq!(!crate_of(&files).cycles().is_empty(), closes, "{folder}: {code}");
    }
}

#[test]
fn a_breach_of_the_table_is_found_and_so_is_a_missing_folder() {
    let breaches = |folders: &[(&str, &[&str])], code: &str| {
        let declarations = String::from_iter(folders.iter().map(|(folder, _)| format!("mod {folder};")));
        let protocol = declarations + "mod lists; mod other; use self::{channel::Peer, ops::Op}; struct Shared;";
        let source = |file: &str| match file.strip_prefix("protocol/").unwrap_or(file) {
            "lib.rs" => Some("mod protocol;".into()),
            "mod.rs" if file != "mod.rs" => Some(protocol.clone()),
            "matching/mod.rs" => Some(code.into()),
            "lists.rs" | "other.rs" => Some(String::new()),
            file => folders.iter().any(|(folder, _)| file == format!("{folder}/mod.rs")).then(String::new),
        };
        Vec::from_iter(Crate::read(&source).breaches_in_protocol())
    };
    for (code, is_breach) in [
        ("use super::{lists::List, ops::Op};", false),
        ("use crate::protocol::Op;", false),
        ("use super::Peer;", true),
        ("use super::other::Item;", true),
        ("use crate::protocol::Shared;", true),
        ("use super::*; fn f(_: Shared) {}", true),
    ] {
        assert_eq!(!breaches(PROTOCOL, code).is_empty(), is_breach, "{code}");
    }
    assert_eq!(breaches(&PROTOCOL[..PROTOCOL.len() - 1], ""), ["protocol/diagnostics/ is missing"]);
}
