//! Facts about the host, and the limits that it sets this process. What cannot be found out is empty or zero.

use std::{
    fmt::Display,
    fs, io,
    os::{
        fd::RawFd,
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

pub use rustix::param::page_size;
use rustix::{
    process::{Resource, Signal, getrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use super::cgroup::{Cgroup, Memory};

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn memory() -> Memory {
    let host = rustix::system::sysinfo();
    let unit = host.mem_unit as usize;
    Memory { ram: host.totalram as usize * unit, swap: host.totalswap as usize * unit }
}

/// The memory and swap that this process may fill, in bytes: the host's, or less in a cgroup.
pub fn memory_size() -> usize {
    Cgroup::own().limit(memory())
}

/// Whether the kernel may refuse a shared page when it is first touched, which it does with SIGBUS.
pub fn may_refuse_pages() -> bool {
    !matches!(fs::read("/proc/sys/vm/overcommit_memory").as_deref(), Ok([b'0' | b'1', ..]))
}

pub const HUGE_PAGE: usize = 2 << 20;

/// Whether a process may ask for transparent huge pages of that size. The kernel would grant some even under `never`.
pub fn allows_huge_pages() -> bool {
    let setting = |name| fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{name}")).unwrap_or_default();
    setting("hpage_pmd_size").trim().parse() == Ok(HUGE_PAGE) && !setting("enabled").contains("[never]")
}

/// The width of the addresses that the kernel gives this process.
#[allow(unsafe_code)]
pub fn address_bits() -> u32 {
    // SAFETY: it takes no pointer. This entry points into the first stack, which is at the very top.
    let top = unsafe { libc::getauxval(libc::AT_RANDOM) } as usize;
    usize::BITS - top.leading_zeros()
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

/// The inode of this thread's network namespace.
pub fn network_namespace() -> u64 {
    fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino())
}

/// The CPUs that this thread may run on, in ascending order.
pub fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

pub fn set_allowed_cpus(cpus: &[usize]) -> io::Result<()> {
    let mut allowed = CpuSet::new();
    cpus.iter().for_each(|&cpu| allowed.set(cpu));
    Ok(sched_setaffinity(None, &allowed)?)
}

/// The package of `cpu`, and the first hardware thread of its core.
pub fn core_of(cpu: usize) -> (Option<usize>, usize) {
    let first_number_in = |file: &str| {
        let text = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}")).ok()?;
        text.split([',', '-', '\n']).next()?.parse().ok()
    };
    (first_number_in("physical_package_id"), first_number_in("thread_siblings_list").unwrap_or(cpu))
}

/// The `NAME=value` entries that a process was started with, each ended by a zero. Only its own user can read them.
pub fn environment_of(pid: u32) -> Vec<u8> {
    fs::read(format!("/proc/{pid}/environ")).unwrap_or_default()
}

/// One line of the kernel's account of a process, which is a PID or `self`.
fn status_of(process: impl Display, field: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(field)?.trim().into()))
}

pub fn parent_of(pid: u32) -> Option<u32> {
    status_of(pid, "PPid:")?.parse().ok()
}

/// Whether this process ignores `signal`.
pub fn ignores(signal: Signal) -> bool {
    let mask = status_of("self", "SigIgn:").and_then(|mask| u128::from_str_radix(&mask, 16).ok());
    mask.is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}

/// Whether this process's descriptor with that number is a socket. Asking does not touch it.
pub fn is_socket(number: RawFd) -> io::Result<bool> {
    Ok(fs::metadata(format!("/proc/self/fd/{number}"))?.file_type().is_socket())
}

/// The names of the abstract Unix sockets in this thread's network namespace, without their leading zero.
pub fn abstract_sockets() -> io::Result<Vec<String>> {
    let table = fs::read("/proc/thread-self/net/unix")?;
    let name_in = |row: &str| Some(row.split_whitespace().nth(7)?.strip_prefix('@')?.into());
    Ok(String::from_utf8_lossy(&table).lines().filter_map(name_in).collect())
}

/// A path to the file that another process calls `path`, whatever its root and working directory.
pub fn path_seen_by(pid: u32, path: &Path) -> PathBuf {
    let (base, path) = path.strip_prefix("/").map_or(("cwd", path), |path| ("root", path));
    Path::new(&format!("/proc/{pid}/{base}")).join(path)
}

pub fn descriptor_limit() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

/// What `ulimit -v` sets, in bytes.
pub fn address_space_limit() -> usize {
    getrlimit(Resource::As).current.map_or(usize::MAX, |limit| limit as usize)
}

/// The largest file that this process may make. Asking for more is answered with SIGXFSZ.
pub fn file_size_limit() -> usize {
    getrlimit(Resource::Fsize).current.map_or(usize::MAX, |limit| limit as usize)
}
