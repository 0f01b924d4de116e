//! Starts, disturbs and watches the members of a cluster.
//!
//! Each member runs the calling test from its start, so a test does nothing before it calls [`over`].

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    mem,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    os::unix::process::ExitStatusExt,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};
use tempfile::NamedTempFile;

use super::{
    history::{History, Step, Witness},
    network::Network,
    program::{self, FIRST_ORDER},
};
use crate::{DEADLINE, command, status_field, this_test, within};

/// Each test has so many ports to give out, and all are seeds.
pub const SEEDS: usize = 5;
/// A failure shows so many lines of so many processes.
const SHOWN: usize = 14;

/// Runs `test` over each of `backends`, side by side, and checks the history of each.
pub fn over(backends: &[&'static str], test: impl Fn(&mut Site) + Sync) {
    if env::var_os(FIRST_ORDER).is_some() {
        program::run();
    }
    thread::scope(|scope| {
        for &backend in backends {
            let named = thread::Builder::new().name(thread::current().name().unwrap().into());
            let test = &test;
            let run = move || {
                let mut site = Site::new(backend);
                test(&mut site);
                site.finish();
            };
            named.spawn_scoped(scope, run).unwrap();
        }
    });
}

/// One process of a [`Site`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Id(usize);

struct Member {
    name: String,
    child: Child,
    /// `None` once it has exited, and all has been read.
    output: Option<BufReader<File>>,
    unfinished_line: String,
    /// All but its steps.
    lines: Vec<String>,
    witness: Witness,
    may_exit: bool,
}

pub struct Site {
    pub backend: &'static str,
    /// How many are to have been founded in the end.
    pub clusters: usize,
    deadline: Duration,
    pub network: Option<Network>,
    variables: Vec<(&'static str, String)>,
    /// Bound but not listening, which keeps each port from other tests and lets a member take it.
    seeds: Vec<Socket>,
    members: Vec<Member>,
    history: History,
}

impl Site {
    fn new(backend: &'static str) -> Self {
        let reserve = |_| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket
        };
        let (seeds, (network, variables, members, history)) = ((0..SEEDS).map(reserve).collect(), Default::default());
        let mut site = Self { backend, clusters: 1, deadline: DEADLINE, network, variables, seeds, members, history };
        site.set(("ALLHANDS_SEEDS", Vec::from_iter((0..SEEDS).map(|place| site.address(place).to_string())).join(",")));
        site.set(("ALLHANDS_TRANSPORTS", backend));
        site.set(("ALLHANDS_SECRET", format!("{:032x}", fastrand::u128(..))));
        site.set(("ALLHANDS_MIN_SIZE", 3));
        site
    }

    pub fn address(&self, place: usize) -> SocketAddr {
        self.seeds[place].local_addr().unwrap().as_socket().unwrap()
    }

    /// For the processes that start from now on.
    pub fn set(&mut self, (variable, value): (&'static str, impl ToString)) {
        self.variables.push((variable, value.to_string()));
    }

    // Starting.

    /// `place` is a host of the network, or else one of the seeds' ports. Beyond those, the kernel picks a port.
    pub fn start(&mut self, name: &str, place: usize) -> Id {
        self.start_with(name, place, &[])
    }

    pub fn start_with(&mut self, name: &str, place: usize, variables: &[(&str, &str)]) -> Id {
        let file = NamedTempFile::new().unwrap();
        let mut command: Command = command(env::current_exe().unwrap());
        command.args(this_test()).envs(self.variables.clone()).envs([("ALLHANDS_NAME", name), (FIRST_ORDER, "")]);
        match &self.network {
            Some(network) => network.place(&mut command, place),
            None if place < SEEDS => _ = command.env("ALLHANDS_PORT", self.address(place).port().to_string()),
            None => {}
        }
        command.envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::null());
        let child = command.stderr(file.reopen().unwrap()).spawn().unwrap();
        let (output, (unfinished_line, lines, witness)) = (Some(BufReader::new(file.into_file())), Default::default());
        self.members.push(Member {
            name: name.into(),
            child,
            output,
            unfinished_line,
            lines,
            witness,
            may_exit: false,
        });
        Id(self.members.len() - 1)
    }

    /// Starts these at the first places, and returns once they have committed a step. They have their names' order.
    pub fn found<const N: usize>(&mut self, names: [&str; N]) -> [Id; N] {
        self.set(("ALLHANDS_MIN_SIZE", N));
        let founders = std::array::from_fn(|place| self.start(names[place], place));
        self.settle(&founders);
        founders
    }

    // Disturbing.

    /// Gives one of the orders that the program knows.
    pub fn tell(&mut self, id: Id, order: &str) {
        self.members[id.0].child.stdin.as_ref().unwrap().write_all(format!("{order}\n").as_bytes()).unwrap();
    }

    /// Returns once all have done the work of one step. Each votes only when it is told to `go`.
    pub fn hold(&mut self, all: &[Id]) {
        let before = Vec::from_iter(all.iter().map(|&id| self.count(id, "held")));
        self.tell(all[0], "hold");
        self.until("all hold", |site| all.iter().zip(&before).all(|(&id, &before)| site.count(id, "held") > before));
    }

    pub fn go(&mut self, all: &[Id]) {
        all.iter().for_each(|&id| self.tell(id, "go"));
    }

    pub fn signal(&mut self, id: Id, signal: Signal) {
        kill_process(Pid::from_child(&self.members[id.0].child), signal).unwrap();
    }

    pub fn stop(&mut self, id: Id) {
        self.signal(id, Signal::STOP);
        self.await_stop(id);
    }

    pub fn await_stop(&mut self, id: Id) {
        let threads = format!("/proc/{}/task", self.members[id.0].child.id());
        self.until("it stops", |_| {
            let mut threads = fs::read_dir(&threads).unwrap().map(|thread| thread.unwrap().file_name());
            threads.all(|thread| status_field(thread.to_str().unwrap(), "State").is_none_or(|state| state == "T"))
        });
    }

    pub fn kill(&mut self, id: Id) {
        self.expect_exit(id);
        self.signal(id, Signal::KILL);
        self.await_death(id);
    }

    pub fn begin_leaving(&mut self, id: Id) {
        self.expect_exit(id);
        self.tell(id, "leave");
    }

    /// Has these leave at once, and waits until they have.
    pub fn leave(&mut self, leavers: &[Id]) {
        leavers.iter().for_each(|&id| self.begin_leaving(id));
        leavers.iter().for_each(|&id| self.await_leaving(id));
    }

    /// Unless this has been called, a process that exits fails the test.
    pub fn expect_exit(&mut self, id: Id) {
        self.members[id.0].may_exit = true;
    }

    // Watching.

    #[track_caller]
    pub fn until(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        let came_true = within(self.deadline, || {
            self.read();
            condition(self)
        });
        assert!(came_true, "over {}, waited in vain until {what}", self.backend);
    }

    /// Returns once just these are the members, and have all committed a step that is later than any so far.
    #[track_caller]
    pub fn settle(&mut self, all: &[Id]) {
        self.read();
        let (before, mut names) = (self.history.lengths(), Vec::from_iter(all.iter().map(|&id| self.name(id))));
        names.sort_unstable();
        self.until(&format!("{names:?} commit a step"), |site| {
            let Some(first) = site.last_step(all[0]) else { return false };
            let is_with_first = |step: Step| {
                (step.origin, step.epoch) == (first.origin, first.epoch)
                    && before.get(&step.origin).is_none_or(|&before| step.number > before)
            };
            let mut members = site.history.members_in(first).to_vec();
            members.sort_unstable();
            members == names && all.iter().all(|&id| site.last_step(id).is_some_and(is_with_first))
        });
    }

    /// Returns the first line of its output that has `words`.
    #[track_caller]
    pub fn await_line(&mut self, id: Id, words: &str) -> String {
        self.until(&format!("`{}` says {words:?}", self.name(id)), |site| site.count(id, words) > 0);
        self.lines(id, words)[0].into()
    }

    #[track_caller]
    fn await_exit(&mut self, id: Id) -> (Option<i32>, Option<i32>) {
        self.expect_exit(id);
        self.until(&format!("`{}` exits", self.name(id)), |site| site.members[id.0].output.is_none());
        let status = self.members[id.0].child.wait().unwrap();
        (status.code(), status.signal())
    }

    #[track_caller]
    pub fn await_death(&mut self, id: Id) {
        assert_eq!(self.await_exit(id), (None, Some(Signal::KILL.as_raw())));
    }

    /// Returns the kind and the message of the error with which it has ended.
    #[track_caller]
    pub fn await_error(&mut self, id: Id) -> String {
        assert_eq!(self.await_exit(id), (Some(1), None));
        self.lines(id, "ended ")[0].into()
    }

    #[track_caller]
    pub fn await_leaving(&mut self, id: Id) {
        assert_eq!((self.await_exit(id), self.count(id, "left") > 0), ((Some(0), None), true));
    }

    /// It never sleeps, so as not to miss the moment.
    pub fn await_port(&self, place: usize) {
        let began = Instant::now();
        while TcpStream::connect(self.address(place)).is_err() {
            assert!(began.elapsed() < DEADLINE, "nothing listens at place {place}");
            thread::yield_now();
        }
    }

    pub fn name(&self, id: Id) -> String {
        self.members[id.0].name.clone()
    }

    pub fn lines(&self, id: Id, words: &str) -> Vec<&str> {
        self.members[id.0].lines.iter().map(String::as_str).filter(|line| line.contains(words)).collect()
    }

    pub fn count(&self, id: Id, words: &str) -> usize {
        self.lines(id, words).len()
    }

    pub fn last_step(&self, id: Id) -> Option<Step> {
        self.members[id.0].witness.last
    }

    /// How often it has been put out, and has come back without its state.
    pub fn returns(&self, id: Id) -> usize {
        self.members[id.0].witness.returns
    }

    /// No step or request of any process has failed so far, and none has logged anything.
    #[track_caller]
    pub fn assert_undisturbed(&self) {
        for id in (0..self.members.len()).map(Id) {
            let mut trouble = ["failed ", " WARN ", " ERROR "].map(|words| self.lines(id, words)).concat();
            // That says only how busy the machine is.
            trouble.retain(|line| !line.contains("waits to join"));
            assert!(trouble.is_empty(), "`{}` says {trouble:#?}", self.name(id));
        }
    }

    fn read(&mut self) {
        for member in &mut self.members {
            let Some(output) = &mut member.output else { continue };
            let status = member.child.try_wait().unwrap();
            while output.read_line(&mut member.unfinished_line).unwrap() > 0 && member.unfinished_line.ends_with('\n') {
                let line = mem::take(&mut member.unfinished_line);
                if !self.history.note(&mut member.witness, line.trim_end()) {
                    member.lines.push(line.trim_end().into());
                }
            }
            if let Some(status) = status {
                (member.output, member.child.stdin) = (None, None);
                assert!(member.may_exit, "`{}` has ended with {status}: {:?}", member.name, member.lines.last());
            }
        }
    }

    fn finish(mut self) {
        self.read();
        let running = Vec::from_iter((0..self.members.len()).filter(|&index| self.members[index].output.is_some()));
        // Or the last would go on alone, which a newcomer does with a state of its own.
        running.iter().for_each(|&index| self.stop(Id(index)));
        running.iter().for_each(|&index| self.kill(Id(index)));
        self.history.check(self.clusters);
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        for member in &mut self.members {
            _ = member.child.kill();
            _ = member.child.wait();
        }
        if thread::panicking() {
            let is_shown = |&(index, _): &(usize, &Member)| index < 3 || index + SHOWN >= self.members.len();
            let mut text = String::new();
            for (index, Member { name, lines, witness, .. }) in self.members.iter().enumerate().filter(is_shown) {
                text += &format!("process {index} over {}, `{name}`, at {:?}\n", self.backend, witness.last);
                text.extend(lines[lines.len().saturating_sub(SHOWN)..].iter().map(|line| format!("    {line:.600}\n")));
            }
            eprint!("{text}");
        }
    }
}
