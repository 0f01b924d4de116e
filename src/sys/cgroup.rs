//! The limits that control groups, of either version, set on this process's memory.
//!
//! They are read afresh each time, since they may be changed. What cannot be read limits nothing.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

/// In bytes.
#[derive(Clone, Copy)]
pub struct Memory {
    pub ram: usize,
    pub swap: usize,
}

#[derive(Default)]
pub struct Cgroup {
    /// The directories from the outermost group that can be seen to this process's own.
    levels: Vec<PathBuf>,
    is_v1: bool,
}

impl Cgroup {
    pub fn own() -> Self {
        let [groups, mounts] = ["/proc/self/cgroup", "/proc/self/mountinfo"].map(text_of);
        Self::find(&groups, &mounts)
    }

    /// From the text of those two files.
    pub fn find(groups: &str, mounts: &str) -> Self {
        let names_memory = |list: &str| list.split(',').any(|name| name == "memory");
        let of_version = |is_v1: bool| {
            let is_wanted =
                |&(controllers, _): &(&str, _)| if is_v1 { names_memory(controllers) } else { controllers.is_empty() };
            let (_, group) =
                groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).find(is_wanted)?;
            let levels_under = |mount: &str| {
                let (places, kind) = mount.split_once(" - ")?;
                let suits = match Vec::from_iter(kind.split(' '))[..] {
                    ["cgroup", _, options] => is_v1 && names_memory(options),
                    ["cgroup2", ..] => !is_v1,
                    _ => false,
                };
                // A container's mount has its own group for a root.
                let mut places = places.split(' ').skip(3).map(unescaped);
                let (root, point) = (places.next().filter(|_| suits)?, places.next()?);
                let mut levels = vec![PathBuf::from(point)];
                for name in Path::new(group).strip_prefix(root).ok()?.components() {
                    levels.push(levels.last().filter(|_| name != Component::ParentDir)?.join(name));
                }
                Some(levels)
            };
            Some(Self { levels: mounts.lines().filter_map(levels_under).max_by_key(Vec::len)?, is_v1 })
        };
        // Where both are mounted, the memory controller belongs to the first version if that names it.
        of_version(true).or_else(|| of_version(false)).unwrap_or_default()
    }

    /// The memory and swap that this process's group may fill.
    pub fn limit(&self, host: Memory) -> usize {
        self.limits(host).last().map_or(host.ram + host.swap, |(_, limit)| limit)
    }

    /// How much more it can fill, if it is going to hold at least `promised` bytes. Cached files do not count, since
    /// the kernel drops them.
    pub fn room(&self, host: Memory, promised: usize) -> usize {
        let held = if self.is_v1 { ["total_rss", "total_shmem"] } else { ["anon", "shmem"] };
        let room = |(level, limit): (&Path, usize)| {
            let statistics = text_of(level.join("memory.stat"));
            limit.saturating_sub(promised.max(held.iter().filter_map(|name| field(&statistics, name)).sum()))
        };
        self.limits(host).filter(|&(_, limit)| limit < host.ram + host.swap).map(room).min().unwrap_or(usize::MAX)
    }

    /// Each level with its limit, which takes those of the levels around it into account.
    fn limits(&self, host: Memory) -> impl Iterator<Item = (&Path, usize)> {
        self.levels.iter().scan((host.ram, host.swap, usize::MAX), |(ram, swap, both), level| {
            let number_in = |file: &str| text_of(level.join(file)).trim().parse().ok();
            let lower = |limit: &mut usize, to: Option<usize>| *limit = to.unwrap_or(usize::MAX).min(*limit);
            if self.is_v1 {
                lower(ram, number_in("memory.limit_in_bytes"));
                lower(both, number_in("memory.memsw.limit_in_bytes"));
                // These know of groups that a container cannot see.
                let statistics = text_of(level.join("memory.stat"));
                lower(ram, field(&statistics, "hierarchical_memory_limit"));
                lower(both, field(&statistics, "hierarchical_memsw_limit"));
            } else {
                lower(ram, number_in("memory.max"));
                lower(swap, number_in("memory.swap.max"));
            }
            Some((&**level, (*ram + *swap).min(*both)))
        })
    }
}

fn text_of(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

fn field(statistics: &str, name: &str) -> Option<usize> {
    statistics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// The table of mounts has these in octal. The names of systemd's groups have backslashes.
fn unescaped(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\134", "\\")
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: Memory = Memory { ram: 10_000, swap: 500 };
    const V1: &str = "cgroup cgroup rw,cpu,memory";
    const V2: &str = "cgroup2 cgroup2 rw";

    /// The limit and the room of a process in `groups`, with `root` of a hierarchy of that `kind` mounted.
    fn figures(groups: &str, (root, kind): (&str, &str), files: &[(&str, &str)]) -> (usize, usize) {
        let point = tempfile::Builder::new().prefix("with space").tempdir().unwrap();
        for (name, text) in files {
            let path = point.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let escaped = point.path().to_str().unwrap().replace(' ', "\\040");
        let mounts = format!("1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root} {escaped} rw shared:4 - {kind}\n");
        let cgroup = Cgroup::find(groups, &mounts);
        (cgroup.limit(HOST), cgroup.room(HOST, 0))
    }

    #[test]
    fn the_tightest_of_nested_limits_counts_in_version_2() {
        let files = [
            ("job/memory.max", "300"),
            ("job/memory.stat", "anon 200\nanon_thp 7\nfile 90\nshmem 50"),
            ("job/step/memory.max", "max"),
            ("job/step/memory.swap.max", "20"),
            ("job/step/task/memory.max", "900"),
            ("job/step/task/memory.stat", "anon 10"),
        ];
        assert_eq!(figures("0::/job/step/task\n", ("/", V2), &files), (320, 310));
        let crowded = [("memory.max", "300"), ("memory.swap.max", "0"), ("memory.stat", "anon 200\nshmem 50")];
        assert_eq!(figures("0::/ours\n", ("/", V2), &crowded), (300, 50));
    }

    #[test]
    fn the_tightest_of_nested_limits_counts_in_version_1() {
        let groups = "5:pids:/other\n4:cpu,memory:/job/a:b\n0::/\n";
        let mut files = vec![
            ("memory.limit_in_bytes", "9223372036854771712"),
            ("job/memory.limit_in_bytes", "300"),
            ("job/a:b/memory.limit_in_bytes", "900"),
        ];
        assert_eq!(figures(groups, ("/", V1), &files), (800, 800));
        files.push(("job/memory.memsw.limit_in_bytes", "310"));
        files.push(("job/memory.stat", "shmem 1\ntotal_rss 100\ntotal_shmem 10"));
        assert_eq!(figures(groups, ("/", V1), &files), (310, 200));
    }

    #[test]
    fn a_container_finds_its_group_at_the_root_of_its_mount() {
        let hidden = [("memory.stat", "hierarchical_memory_limit 300\nhierarchical_memsw_limit 300")];
        assert_eq!(figures("4:memory:/pod\\x2d1\n", ("/pod\\134x2d1", V1), &hidden), (300, 300));
        assert_eq!(figures("0::/\n", ("/", V2), &[("memory.max", "300")]), (800, 800));
    }

    #[test]
    fn without_a_limit_that_applies_there_is_the_whole_host() {
        for (groups, text) in [("0::/\n", "max"), ("0::/\n", "20000"), ("0::/../other\n", "300"), ("", "300")] {
            assert_eq!(figures(groups, ("/", V2), &[("memory.max", text)]), (10_500, usize::MAX), "{groups}");
        }
    }
}
