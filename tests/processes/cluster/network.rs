//! Hosts that are network namespaces, and switches between which their cables can be moved.

use std::{
    fs::File,
    os::{
        fd::{AsFd, AsRawFd},
        unix::process::CommandExt,
    },
    process::{self, Command},
    thread,
};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::{
    SHORT_TIMEOUT,
    site::{Site, over},
};
use crate::hosts::run;

const PORT: u16 = 7400;
const SWITCHES: usize = 3;

/// The switches are in a namespace of the thread that has made this.
pub struct Network {
    /// A host outlives its processes, and its kernel answers for them.
    hosts: Vec<File>,
}

pub fn on_hosts(hosts: usize, test: impl Fn(&mut Site) + Sync) {
    over(&["shm,tcp"], |site| {
        site.set(SHORT_TIMEOUT);
        site.network = Some(Network::of(hosts));
        test(site);
    });
}

pub fn network(site: &Site) -> &Network {
    site.network.as_ref().unwrap()
}

fn enter_new_namespace() -> File {
    // SAFETY: a network namespace of its own changes nothing about the thread's memory or descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("making a network namespace needs root");
    File::open("/proc/thread-self/ns/net").unwrap()
}

fn address(host: usize) -> String {
    format!("10.0.0.{}", host + 1)
}

impl Network {
    /// All are on switch 0.
    fn of(hosts: usize) -> Self {
        let switches = enter_new_namespace();
        (0..SWITCHES).for_each(|switch| run("ip", &format!("link add switch{switch} up type bridge")));
        let switches = format!("/proc/{}/fd/{}", process::id(), switches.as_raw_fd());
        let make_host = |host| {
            let namespace = enter_new_namespace();
            run("ip", &format!("link add eth0 up type veth peer name to{host} netns {switches}"));
            run("ip", &format!("address add {}/24 dev eth0", address(host)));
            run("ip", "link set lo up");
            namespace
        };
        let on_own_thread = |host| thread::scope(|scope| scope.spawn(|| make_host(host)).join().unwrap());
        let network = Self { hosts: (0..hosts).map(on_own_thread).collect() };
        network.heal();
        network
    }

    /// Has `command` run on `host`, with every host for a seed.
    pub fn place(&self, command: &mut Command, host: usize) {
        let seeds = Vec::from_iter((0..self.hosts.len()).map(|host| format!("{}:{PORT}", address(host))));
        command.envs([("ALLHANDS_SEEDS", seeds.join(",")), ("ALLHANDS_PORT", PORT.to_string())]);
        let namespace = self.hosts[host].try_clone().unwrap();
        let enter = move || Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?);
        // SAFETY: it is one system call, which neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
    }

    /// From now on these reach only the hosts on that switch. Nothing tells them so.
    pub fn move_to(&self, switch: usize, hosts: &[usize]) {
        hosts.iter().for_each(|host| run("ip", &format!("link set to{host} master switch{switch} up")));
    }

    /// From now on these do not reach each other, though they reach the rest.
    pub fn isolate(&self, hosts: &[usize]) {
        hosts.iter().for_each(|host| run("ip", &format!("link set to{host} type bridge_slave isolated on")));
    }

    pub fn heal(&self) {
        for host in 0..self.hosts.len() {
            self.move_to(0, &[host]);
            run("ip", &format!("link set to{host} type bridge_slave isolated off"));
        }
    }
}
